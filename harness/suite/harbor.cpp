#include "suite/harbor.hpp"

#include <algorithm>
#include <sstream>

#include "nearlight/error.hpp"
#include "suite/scaffold.hpp"
#include "suite/schema.hpp"
#include "support/files.hpp"
#include "task/catalog.hpp"

namespace nearlight::harness {
namespace {

namespace fs = std::filesystem;

void copy_to(const fs::path& from, const fs::path& to) {
  fs::create_directories(to.parent_path());
  fs::copy(from, to, fs::copy_options::recursive);
}

// The program and what it needs, without any task.
void copy_installation(const fs::path& to) {
  const fs::path root = installation();
  copy_to(fs::canonical("/proc/self/exe"), to / "bin/nearlight");
  for (const fs::directory_entry& entry : fs::directory_iterator(root / "lib")) {
    const std::string name = entry.path().filename();
    if (name.starts_with("libnearlight") && name.find(".so") != std::string::npos)
      copy_to(entry, to / "lib" / name);
  }
  for (const fs::directory_entry& entry : fs::directory_iterator(root / "lib/nearlight")) {
    const fs::path name = entry.path().filename();
    if (name != "tasks" && name != "templates") copy_to(entry, to / "lib/nearlight" / name);
  }
}

// All tasks share the installation's bytes, where the file system has hard links.
void share(const fs::path& from, const fs::path& to) {
  std::error_code refusal;
  fs::copy(from, to, fs::copy_options::recursive | fs::copy_options::create_hard_links, refusal);
  if (refusal) fs::copy(from, to, fs::copy_options::recursive | fs::copy_options::skip_existing);
}

bool includes_only_the_kit(const fs::path& source) {
  std::istringstream lines(read_file(source, 1));
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("#include \"") && !line.starts_with("#include \"kit/") &&
        !line.starts_with("#include \"nearlight/"))
      return false;
    if (line.starts_with("#include \"kit/executor")) return false;
  }
  return true;
}

// The baseline's source, where that can be compiled alone; else a skeleton.
void write_starter(const Task& task, const fs::path& app) {
  const bool is_widened = std::ranges::any_of(task.cases.front().outputs, [](const ArgumentSpec& output) {
    return output.widen && widened(output.dtype) != output.dtype;
  });
  for (const std::string name : {"baseline.cu", "baseline.cpp", "reference.cpp"}) {
    for (const fs::path& source : {task.folder / name, task.folder / "source" / name}) {
      if (!fs::exists(source) || !includes_only_the_kit(source) ||
          (is_widened && name.starts_with("reference")))
        continue;
      if (source.extension() == ".cu" ||
          read_file(source, 1).find("\nNEARLIGHT_EXPORT") != std::string::npos) {
        return copy_to(source, app / ("solution" + source.extension().string()));
      }
    }
  }
  copy_to(template_path("skeleton.cu"), app / "solution.cu");
}

// The solution goes where only Harbor's oracle sees it, and the rest to the agent and the verifier alike.
void copy_code(const Task& task, const fs::path& folder) {
  for (const fs::directory_entry& entry : fs::directory_iterator(task.folder)) {
    const std::string name = entry.path().filename();
    if (name.starts_with("solution.")) {
      copy_to(entry, folder / "solution" / name);
    } else if (entry.is_regular_file() && !name.starts_with('.')) {
      copy_to(entry, folder / "tests/task" / name);
      copy_to(entry, folder / "environment/app/task" / name);
    }
  }
  if (!fs::exists(task.folder / "solution.so") && !fs::exists(task.folder / "solution.cpu.so")) {
    for (const char* stand_in : {"baseline.cpu.so", "reference.cpu.so"}) {
      if (fs::exists(task.folder / stand_in))
        return copy_to(task.folder / stand_in, folder / "solution/solution.cpu.so");
    }
  }
}

void export_task(const Task& task, const fs::path& folder) {
  if (const auto problems = schema_problems(task.folder / "task.toml"); !problems.empty())
    throw InvalidArgument(problems.front());
  if (fs::exists(folder)) throw InvalidArgument("two tasks are named '" + short_name(task) + "'");
  std::string package_release = NEARLIGHT_CUDA_RELEASE;
  std::ranges::replace(package_release, '.', '-');
  write_template("harbor", folder,
                 {{"CUDA", NEARLIGHT_CUDA_RELEASE},
                  {"CUDA_PACKAGES", package_release},
                  {"INSTRUCTION", read_text_file(task.folder / "instruction.md", 1)}});
  write_file(folder / "task.toml", read_text_file(task.folder / "task.toml", 1));
  copy_code(task, folder);
  write_starter(task, folder / "environment/app");
}

}  // namespace

void export_to_harbor(std::span<const Task> tasks, const fs::path& folder) {
  make_folder(folder, [&](const fs::path& draft) {
    fs::path first;
    for (const Task& task : tasks) {
      export_task(task, draft / short_name(task));
      const fs::path own = draft / short_name(task) / "environment/nearlight";
      if (first.empty()) {
        copy_installation(first = own);
      } else {
        share(first, own);
      }
    }
  });
}

}  // namespace nearlight::harness
