#include <algorithm>
#include <iostream>
#include <iterator>
#include <map>
#include <memory>
#include <sstream>

#include "base/text.hpp"
#include "command.hpp"
#include "nearlight/error.hpp"
#include "nearlight/runtime.hpp"
#include "task/catalog.hpp"
#include "task/flashinfer.hpp"
#include "tools/suite/audit.hpp"
#include "tools/suite/describe.hpp"
#include "tools/suite/harbor.hpp"
#include "tools/suite/migrate.hpp"
#include "tools/suite/scaffold.hpp"
#include "tools/suite/schema.hpp"

namespace nearlight::cli {
namespace {

namespace fs = std::filesystem;
using harness::printable;

struct TaskOptions {
  std::string subject;
  std::optional<std::string> choice;
  std::vector<std::string> tasks;
  std::string org = "local";
  bool compose = false;
  bool json = false;
};

std::string joined(const std::vector<std::string>& parts) {
  std::string text;
  for (const std::string& part : parts) text += (text.empty() ? "" : ", ") + part;
  return text;
}

std::vector<fs::path> installed_folders() {
  std::vector<fs::path> folders = harness::find_set(harness::installed_tasks());
  if (folders.empty())
    throw InvalidArgument("no tasks are installed in " + harness::installed_tasks().string());
  return folders;
}

// A folder comes before an installed task of its name. It is not loaded here, since what is wrong with it is
// for the audit to say.
std::vector<fs::path> folders_named(const std::string& choice) {
  const fs::path path(choice);
  std::error_code ignored;
  if (path.filename() == "task.toml" && fs::exists(path, ignored))
    return {path.has_parent_path() ? path.parent_path() : "."};
  if (!path.empty() && fs::exists(path / "task.toml", ignored)) return {path};
  if (std::vector<fs::path> set = harness::find_set(path); !set.empty()) return set;
  if (harness::data_set_of(path))
    throw InvalidArgument(
        "'" + choice + "' is a FlashInfer-Bench problem, which only `eval`, `profile` and `task show` read");
  return {harness::find_task(choice, harness::installed_tasks()).folder};
}

std::vector<harness::Task> loaded(const std::vector<fs::path>& folders) {
  std::vector<harness::Task> tasks;
  tasks.reserve(folders.size());
  for (const fs::path& folder : folders) tasks.push_back(harness::load_task(folder));
  return tasks;
}

const std::string& checked_org(const TaskOptions& options) {
  if (!harness::is_name_part(options.org)) {
    throw InvalidArgument("--org must be of letters, digits, '.', '_' and '-', but is '" + options.org + "'");
  }
  return options.org;
}

ExitCode list(const TaskOptions& options) {
  std::vector<harness::Task> tasks = loaded(installed_folders());
  std::ranges::sort(tasks, {}, [](const harness::Task& task) { return std::tie(task.family, task.name); });
  std::vector<std::string> families;
  for (const harness::Task& task : tasks) {
    if (families.empty() || families.back() != task.family) families.push_back(task.family);
  }
  const bool is_family = options.choice && std::ranges::count(families, *options.choice) > 0;
  std::erase_if(tasks, [&](const harness::Task& task) {
    return is_family ? task.family != *options.choice
                     : options.choice && !harness::is_about(task, *options.choice);
  });
  if (tasks.empty())
    throw InvalidArgument("there is no family or keyword '" + *options.choice + "'; the families are " +
                          joined(families));
  std::cout << (options.json ? pretty(harness::list_as_json(tasks)) : harness::list_tasks(tasks));
  return ExitCode::passed;
}

ExitCode show_task(const TaskOptions& options) {
  std::vector<harness::Task> tasks;
  if (harness::data_set_of(options.subject)) {
    tasks.push_back(harness::load_from_data_set(options.subject));
  } else {
    std::ranges::transform(folders_named(options.subject), std::back_inserter(tasks), harness::load_folder);
  }
  std::cout << (tasks.size() == 1 ? harness::describe_task(tasks.front()) : harness::list_tasks(tasks));
  return ExitCode::passed;
}

ExitCode make_new(const TaskOptions& options) {
  const std::string name = harness::make_new_task(options.subject, checked_org(options));
  std::cout << "Made the task " << name << " in " << printable(fs::absolute(options.subject).string())
            << "\nGive that folder to `nearlight bench` to evaluate it, and to `nearlight task check` after "
               "each change.\n";
  return ExitCode::passed;
}

ExitCode check(const TaskOptions& options) {
  const std::vector<fs::path> folders = options.choice ? folders_named(*options.choice) : installed_folders();
  std::size_t passed = 0;
  for (const fs::path& folder : folders) {
    const harness::Audit audit = harness::audit_task(folder);
    const fs::path installed = folder.lexically_relative(harness::installed_tasks());
    const std::string name =
        printable((installed.empty() || *installed.begin() == ".." ? folder : installed).string());
    if (audit.problems.empty()) {
      ++passed;
      std::cout << "pass  " << name << ": " << audit.cases << (audit.cases == 1 ? " case" : " cases")
                << "; the gate rejects " << joined(audit.rejected) << '\n';
      for (const std::string& note : audit.notes) std::cout << "      note: " << printable(note) << '\n';
    } else {
      std::cout << "FAIL  " << name << '\n';
      for (const std::string& problem : audit.problems) {
        std::istringstream lines(problem);  // a compiler's messages have several
        for (std::string line; std::getline(lines, line);) std::cout << "      " << printable(line) << '\n';
      }
    }
    std::cout << std::flush;
  }
  if (folders.size() > 1) std::cout << passed << " of " << folders.size() << " tasks passed\n";
  return passed == folders.size() ? ExitCode::passed : ExitCode::check_failed;
}

ExitCode migrate(const TaskOptions& options) {
  const std::string& org = checked_org(options);
  const harness::FoundTasks found = harness::task_files_at(options.subject);
  for (const fs::path& link : found.links)
    std::cout << printable(link.string()) << ": a link to a folder, which is searched only if you name it\n";
  for (const std::string& failure : found.failures) std::cerr << "nearlight: " << printable(failure) << '\n';
  if (found.files.empty() && found.failures.empty())
    throw InvalidArgument("there is no task.toml under '" + options.subject + "'");
  std::error_code ignored;
  std::map<fs::path, int> users;
  for (const fs::path& file : found.files) ++users[fs::canonical(file, ignored)];
  ExitCode code = found.failures.empty() ? ExitCode::passed : ExitCode::bad_input;
  for (const fs::path& file : found.files) {
    try {
      const harness::Migration done =
          harness::migrate_task_file(file, org, users[fs::canonical(file, ignored)] > 1);
      std::string outcome =
          done.changes.empty() ? "already at schema 1.1" : "migrated: " + joined(done.changes);
      if (!done.newer_schema.empty()) outcome = "left alone, since schema " + done.newer_schema + " is newer";
      std::cout << printable(file.string() + ": " + outcome) << '\n';
    } catch (const Error& error) {
      std::cerr << "nearlight: " << printable(error.what()) << " (the file is unchanged)\n";
      code = ExitCode::bad_input;
    }
  }
  return code;
}

ExitCode export_tasks(const TaskOptions& options) {
  std::vector<fs::path> folders = options.tasks.empty() ? installed_folders() : std::vector<fs::path>{};
  for (const std::string& name : options.tasks)
    std::ranges::copy(folders_named(name), std::back_inserter(folders));
  const std::vector<harness::Task> tasks = loaded(folders);
  for (const fs::path& file : harness::export_to_harbor(tasks, options.subject, options.compose))
    std::cerr << "Note: " << printable(file.string()) << " is left out, as no code of the task names it.\n";
  std::cout << "Wrote " << tasks.size() << (tasks.size() == 1 ? " Harbor task to " : " Harbor tasks to ")
            << printable(options.subject) << '\n';
  if (!built_with_cuda())
    std::cerr << "WARNING: this Nearlight was built without CUDA, so its tasks cannot run on a GPU.\n";
  return ExitCode::passed;
}

Command task_command() {
  const auto options = std::make_shared<TaskOptions>();
  const auto running = [options](ExitCode (*action)(const TaskOptions&)) {
    return [options, action] { return action(*options); };
  };
  const Option org{"--org", "ORG", "The first half of a new name, org/name; the default is local",
                   &options->org};
  return {
      .name = "task",
      .help = "List, show, make, audit, migrate and export tasks",
      .subcommands = {
          {"list",
           "List the installed tasks",
           {{"family", "WORD", "Only this family, or the tasks with this keyword or this word in their name",
             &options->choice},
            {"--json", "", "Print JSON", &options->json}},
           running(list)},
          {"show",
           "Print a task's contract, cases and instruction",
           {{"task", "TASK", "A task's name or folder", &options->subject}},
           running(show_task)},
          {"new",
           "Make a task folder that evaluates as it is",
           {{"folder", "FOLDER", "A new or empty folder, which also names the task", &options->subject}, org},
           running(make_new)},
          {"check",
           "Audit a task's schema, gate and code, on its small cases on the CPU",
           {{"task", "TASK", "A task's name, its folder, or a folder of tasks; the default is all installed",
             &options->choice}},
           running(check)},
          {"migrate",
           "Bring legacy task.toml files to Harbor's schema 1.1, in place",
           {{"path", "PATH", "A task.toml, or a folder to search for them", &options->subject}, org},
           running(migrate)},
          {"export",
           "Write complete Harbor tasks: environment, verifier and solution",
           {{"folder", "DIR", "A new or empty folder", &options->subject},
            {"--task", "TASK", "Only this task, by name or folder, or this folder of tasks. Repeatable",
             &options->tasks},
            {"--compose", "",
             "Add a compose file that lets ncu run under Docker; Daytona, Beam and GKE refuse it",
             &options->compose}},
           running(export_tasks)},
      }};
}

const Registration kTask(task_command);

}  // namespace
}  // namespace nearlight::cli
