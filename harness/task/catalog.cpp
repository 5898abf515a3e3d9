#include "task/catalog.hpp"

#include <algorithm>
#include <vector>

#include "nearlight/error.hpp"

namespace nearlight::harness {
namespace {

namespace fs = std::filesystem;

bool holds_task(const fs::path& folder) {
  std::error_code ignored;
  return fs::exists(folder / "task.toml", ignored);
}

std::vector<fs::path> task_folders(const fs::path& root) {
  std::vector<fs::path> folders;
  std::error_code ignored;
  for (const fs::directory_entry& family : fs::directory_iterator(root, ignored)) {
    for (const fs::directory_entry& entry : fs::directory_iterator(family, ignored)) {
      if (holds_task(entry)) folders.push_back(entry);
    }
  }
  std::sort(folders.begin(), folders.end());
  return folders;
}

}  // namespace

fs::path installed_tasks() {
  return fs::canonical("/proc/self/exe").parent_path().parent_path() / NEARLIGHT_TASKS_FOLDER;
}

Task find_task(const std::string& name_or_path, const fs::path& root) {
  std::string known;
  for (const fs::path& folder : task_folders(root)) {
    Task task = load_task(folder);
    const std::string short_name = task.name.substr(task.name.find('/') + 1);
    if (name_or_path == task.name || name_or_path == short_name) return task;
    known += (known.empty() ? "" : ", ") + short_name;
  }
  const fs::path path(name_or_path);
  if (path.filename() == "task.toml") return load_task(path.parent_path());
  if (!path.empty() && holds_task(path)) return load_task(path);
  throw InvalidArgument(
      "'" + name_or_path + "' is neither a task's name nor a folder with a task.toml; " +
      (known.empty() ? "no tasks are installed in " + root.string() : "the tasks are " + known));
}

}  // namespace nearlight::harness
