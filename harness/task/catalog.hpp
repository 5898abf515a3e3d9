#pragma once

#include <filesystem>
#include <string>

#include "task/task.hpp"

namespace nearlight::harness {

/// Where the running program's own tasks are, in a build tree and in an installation alike.
std::filesystem::path installed_tasks();

/// The task under `root`/<family>/ with this name ("name" or "org/name"), or else the one at this path.
Task find_task(const std::string& name_or_path, const std::filesystem::path& root);

}  // namespace nearlight::harness
