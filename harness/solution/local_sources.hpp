#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "eval/result.hpp"

namespace nearlight::harness {

/// `file`, whose text is `content`, and then the files near it that its `#include "..."` or `import` lines
/// lead to.
std::vector<SourceFile> local_sources(const std::filesystem::path& file, const std::string& content);

/// Where the one with `path` lies: from the folder of `file` or, for a header such as "family/shared.hpp",
/// from two folders above.
std::filesystem::path place_of_source(const std::filesystem::path& file, const std::filesystem::path& path);

}  // namespace nearlight::harness
