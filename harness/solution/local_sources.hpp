#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "eval/result.hpp"

namespace nearlight::harness {

/// `file`, whose text is `content`, and then the files near it that its `#include "..."` or `import` lines
/// lead to. Their paths are relative to its folder.
std::vector<SourceFile> local_sources(const std::filesystem::path& file, const std::string& content);

}  // namespace nearlight::harness
