#include "evaluation_flags.hpp"

#include "judge/eval/selection.hpp"
#include "judge/solution/description.hpp"
#include "task/catalog.hpp"
#include "task/flashinfer.hpp"
#include "task/sol_problem.hpp"

namespace nearlight::cli {
namespace {

namespace fs = std::filesystem;

double seconds(const std::optional<double>& given, double otherwise, const std::string& flag) {
  if (given && !(*given > 0)) throw InvalidArgument(flag + ": expected a number of seconds above 0");
  return given.value_or(otherwise);
}

}  // namespace

Option precision_flag(std::string& precision) {
  return {"--precision",
          "accurate|fast",
          "fast lets the solution round more, under the looser gate of a task that has one",
          &precision,
          {"accurate", "fast"}};
}

std::vector<Option> bench_flags(BenchOptions& options) {
  return {
      {"--device", "auto|cpu|cuda[:N]", "Where to run; auto, the default, takes the first GPU if it can",
       &options.device},
      {"--case", "N|AXES",
       "Only this case: its number, or axes as in B=8,H=28. Repeatable; overrides --coverage",
       &options.cases},
      {"--coverage",
       "quick|full",
       "The small cases (default on the CPU) or all (default on a GPU)",
       &options.coverage,
       {"quick", "full"}},
      {"--effort",
       "scan|standard",
       "1 draw and 3 timed calls (default on the CPU), or 10 and 50 (default on a GPU)",
       &options.effort,
       {"scan", "standard"}},
      precision_flag(options.precision),
      {"--draws", "N", "Check each case on this many fresh draws, in place of the effort's", &options.draws},
      {"--peers", "", "Time the task's peers even if it has them only on request", &options.with_peers},
      {"--no-peers", "", "Time only the task's own baseline", &options.without_peers},
      {"--seed", "N", "Repeat the draws of an earlier run; the default is a fresh seed", &options.seed},
      {"--json", "FILE", "Also write the results, with every sample, to this file", &options.json},
      {"--record", "FILE|DIR/", "Also write a run record; in a folder it gets a name of its own",
       &options.record},
      force_flag(options.force),
  };
}

std::vector<Option> subject_flags(SubjectOptions& options) {
  return {
      {"task", "TASK",
       "A task's name or folder, or a problem of SOL-ExecBench, KernelBench, GPU MODE or FlashInfer-Bench",
       &options.task},
      {"--solution", "FILE",
       "A .cu, .cpp, .c, .so or .py file, or a solution.json; the default is the task's own",
       &options.solution},
      {"--definition", "FILE", "A SOL-ExecBench definition.json, in place of the folder's",
       &options.definition},
      {"--workload", "FILE", "A SOL-ExecBench workload.jsonl, in place of the folder's", &options.workload},
      {"--timeout", "SECONDS", "How long the solution may take over one case; the default is 600",
       &options.timeout},
      {"--compile-timeout", "SECONDS", "How long one build may take; the default is 300",
       &options.compile_timeout},
  };
}

harness::Task task_for(const SubjectOptions& options, const std::string& device, bool is_one_of_many) {
  if (!options.definition && !options.workload) {
    if (!options.task)
      throw InvalidArgument("a task is required, or --definition and --workload (see --help)");
    harness::Task task = harness::find_outline(*options.task);
    if (!task.cases.empty()) return task;
    return harness::with_cases(std::move(task), harness::choose_device(device).device,
                               session_options(options, {}).timeout_seconds,
                               is_one_of_many && !options.solution);
  }
  if (!options.task && !options.definition)
    throw InvalidArgument("--workload needs a problem's folder or --definition");
  const std::string& named = options.definition ? *options.definition : *options.task;
  if (harness::data_set_of(named)) {
    if (!options.workload) return harness::load_from_data_set(named);
    harness::Task task = harness::load_problem(named, {*options.workload});
    task.file = named;
    return task;
  }
  const fs::path folder =
      options.task ? fs::path(*options.task) : fs::path(*options.definition).parent_path();
  return harness::load_problem(options.definition.value_or(folder / "definition.json"),
                               {options.workload.value_or(folder / "workload.jsonl")});
}

std::pair<std::string, std::string> name_and_precision(const std::string& title,
                                                       const std::string& precision) {
  constexpr std::string_view kFast = " (fast)";
  std::error_code ignored;
  if (!title.ends_with(kFast) || fs::exists(title, ignored)) return {title, precision};
  return {title.substr(0, title.size() - kFast.size()), "fast"};
}

harness::Task in_mode(harness::Task task, const std::string& precision) {
  if (precision == "fast") return harness::in_fast_mode(std::move(task));
  return task;
}

harness::SessionOptions session_options(const SubjectOptions& options, Device device) {
  return {.target = {device,
                     seconds(options.compile_timeout, harness::kDefaultCompileSeconds, "--compile-timeout")},
          .timeout_seconds = seconds(options.timeout, harness::kDefaultCaseSeconds, "--timeout")};
}

}  // namespace nearlight::cli
