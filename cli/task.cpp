#include <iostream>
#include <memory>
#include <sstream>

#include "command.hpp"
#include "nearlight/error.hpp"
#include "nearlight/runtime.hpp"
#include "suite/audit.hpp"
#include "suite/describe.hpp"
#include "suite/harbor.hpp"
#include "suite/migrate.hpp"
#include "suite/scaffold.hpp"
#include "suite/schema.hpp"
#include "support/text.hpp"
#include "task/catalog.hpp"

namespace nearlight::cli {
namespace {

namespace fs = std::filesystem;
using harness::printable;

struct TaskOptions {
  std::string subject;
  std::optional<std::string> choice;
  std::vector<std::string> tasks;
  std::string org = "local";
};

std::string joined(const std::vector<std::string>& parts) {
  std::string text;
  for (const std::string& part : parts) text += (text.empty() ? "" : ", ") + part;
  return text;
}

std::vector<harness::Task> all_tasks() {
  std::vector<harness::Task> tasks;
  for (const fs::path& folder : harness::find_set(harness::installed_tasks()))
    tasks.push_back(harness::load_task(folder));
  if (tasks.empty())
    throw InvalidArgument("no tasks are installed in " + harness::installed_tasks().string());
  return tasks;
}

const std::string& checked_org(const TaskOptions& options) {
  if (!harness::is_name_part(options.org)) {
    throw InvalidArgument("--org must be of letters, digits, '.', '_' and '-', but is '" + options.org + "'");
  }
  return options.org;
}

ExitCode list(const TaskOptions& options) {
  std::vector<harness::Task> tasks = all_tasks();
  std::vector<std::string> families;
  for (const harness::Task& task : tasks) {
    if (families.empty() || families.back() != harness::family_of(task))
      families.push_back(harness::family_of(task));
  }
  std::erase_if(tasks, [&](const harness::Task& task) {
    return options.choice && harness::family_of(task) != *options.choice;
  });
  if (tasks.empty())
    throw InvalidArgument("there is no family '" + *options.choice + "'; the families are " +
                          joined(families));
  std::cout << harness::list_tasks(tasks);
  return ExitCode::passed;
}

ExitCode show(const TaskOptions& options) {
  std::cout << harness::describe_task(harness::find_task(options.subject, harness::installed_tasks()));
  return ExitCode::passed;
}

ExitCode make_new(const TaskOptions& options) {
  const std::string name = harness::make_new_task(options.subject, checked_org(options));
  std::cout << "Made the task " << name << " in " << printable(fs::absolute(options.subject).string())
            << "\nGive that folder to `nearlight bench` to evaluate it, and to `nearlight task check` after "
               "each change.\n";
  return ExitCode::passed;
}

// A folder is not loaded here, since what is wrong with it is for the audit to say.
std::vector<fs::path> folders_to_check(const std::optional<std::string>& choice) {
  if (!choice) {
    std::vector<fs::path> folders;
    for (const harness::Task& task : all_tasks()) folders.push_back(task.folder);
    return folders;
  }
  const fs::path path(*choice);
  if (path.filename() == "task.toml" && fs::exists(path))
    return {path.has_parent_path() ? path.parent_path() : "."};
  if (!path.empty() && fs::exists(path / "task.toml")) return {path};
  return {harness::find_task(*choice, harness::installed_tasks()).folder};
}

ExitCode check(const TaskOptions& options) {
  const std::vector<fs::path> folders = folders_to_check(options.choice);
  std::size_t passed = 0;
  for (const fs::path& folder : folders) {
    const harness::Audit audit = harness::audit_task(folder);
    const std::string name =
        printable(options.choice.value_or(folder.lexically_relative(harness::installed_tasks())));
    if (audit.problems.empty()) {
      ++passed;
      std::cout << "pass  " << name << ": " << audit.cases << (audit.cases == 1 ? " case" : " cases")
                << "; the gate rejects " << joined(audit.rejected) << '\n';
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
  ExitCode code = ExitCode::passed;
  for (const fs::path& file : harness::task_files_at(options.subject)) {
    try {
      const harness::Migration done = harness::migrate_task_file(file, org);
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
  std::vector<harness::Task> tasks = options.tasks.empty() ? all_tasks() : std::vector<harness::Task>{};
  for (const std::string& name : options.tasks)
    tasks.push_back(harness::find_task(name, harness::installed_tasks()));
  harness::export_to_harbor(tasks, options.subject);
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
           {{"family", "FAMILY", "Only this family", &options->choice}},
           running(list)},
          {"show",
           "Print a task's contract, cases and instruction",
           {{"task", "TASK", "A task's name or folder", &options->subject}},
           running(show)},
          {"new",
           "Make a task folder that evaluates as it is",
           {{"folder", "FOLDER", "A new or empty folder, which also names the task", &options->subject}, org},
           running(make_new)},
          {"check",
           "Audit a task's schema, gate and code, on its small cases on the CPU",
           {{"task", "TASK", "A task's name or folder; the default is all installed tasks",
             &options->choice}},
           running(check)},
          {"migrate",
           "Bring legacy task.toml files to Harbor's schema 1.1, in place",
           {{"path", "PATH", "A task.toml, or a folder to search for them", &options->subject}, org},
           running(migrate)},
          {"export",
           "Write complete Harbor tasks: environment, verifier and solution",
           {{"folder", "DIR", "A new or empty folder", &options->subject},
            {"--task", "TASK", "Only this task, by name or folder. Repeatable", &options->tasks}},
           running(export_tasks)},
      }};
}

const Registration kTask(task_command);

}  // namespace
}  // namespace nearlight::cli
