#include "evaluation.hpp"

#include <algorithm>
#include <iostream>
#include <random>
#include <set>

#include "eval/score.hpp"
#include "eval/selection.hpp"
#include "record/json.hpp"
#include "record/recorder.hpp"
#include "report/json.hpp"
#include "report/output_file.hpp"
#include "report/table.hpp"
#include "sol/trace_file.hpp"
#include "solution/task_code.hpp"
#include "support/text.hpp"
#include "task/catalog.hpp"

namespace nearlight::cli {
namespace {

namespace fs = std::filesystem;
using harness::printable;

Device device_for(const BenchOptions& options) {
  const harness::DeviceChoice choice = harness::choose_device(options.device);
  if (!choice.why_not_gpu.empty()) {
    std::cerr << (machine_has_nvidia_gpu() ? "WARNING: THE GPU IS NOT USED. " : "")
              << "Using the CPU back end: " << choice.why_not_gpu << ".\n";
  }
  return choice.device;
}

std::vector<harness::Case> cases_for(const harness::Task& task, const BenchOptions& options, Device device) {
  if (!options.cases.empty()) return harness::select_cases(task, options.cases);
  if (options.coverage.value_or(device.is_cuda() ? "full" : "quick") == "full") return task.cases;
  std::vector<harness::Case> cases = harness::quick_cases(task);
  if (!options.coverage && cases.size() < task.cases.size()) {
    std::cerr << "On the CPU only the " << cases.size() << " small cases run; --coverage full runs all "
              << task.cases.size() << ".\n";
  }
  return cases;
}

bool holds_code_or_contract(const fs::path& file) {
  std::error_code ignored;
  if (!fs::is_regular_file(file, ignored)) return false;
  const fs::path real = fs::canonical(file);
  const std::set<fs::path> names{"task.toml", "definition.json", "workload.jsonl", "solution.json"};
  const std::set<fs::path> endings{".cu", ".cuh", ".cpp", ".cc", ".cxx",        ".c",
                                   ".h",  ".hpp", ".py",  ".so", ".safetensors"};
  if (names.contains(real.filename()) || endings.contains(real.extension())) return true;
  try {
    return real.extension() == ".json" &&
           records::parse_json(records::read_text(real)).find("spec.entry_point") != nullptr;
  } catch (const InvalidArgument&) {
    return false;
  }
}

// A slip of the hand must not put a report in place of a source, or of another report.
void refuse_shared_paths(const EvalOptions& options) {
  std::set<fs::path> taken;
  for (const auto& input : {options.subject.solution, options.subject.definition, options.subject.workload}) {
    if (input && !input->empty()) taken.insert(fs::weakly_canonical(fs::absolute(*input)));
  }
  for (const auto& output : {options.trace, options.bench.json, options.bench.record}) {
    std::error_code ignored;
    if (!output || output->empty() || fs::is_other(*output, ignored)) continue;
    if (!taken.insert(fs::weakly_canonical(fs::absolute(*output))).second)
      throw InvalidArgument("'" + *output +
                            "' would be overwritten, and this run reads or writes it already");
    if (holds_code_or_contract(*output))
      throw InvalidArgument("'" + *output + "' would be overwritten, and it is part of a task or a solution");
  }
}

// In a set, --solution is a folder of files named after the tasks, or the name of a file in each task's
// folder.
std::optional<fs::path> solution_in_set(const harness::Task& task, const fs::path& given, Device device) {
  if (!fs::is_directory(given))
    return fs::exists(task.folder / given) ? std::optional(task.folder / given) : std::nullopt;
  std::optional<fs::path> needs_gpu;
  for (const std::string& name : {harness::short_name(task), task.folder.filename().string()}) {
    for (const char* ending : {".json", ".py", ".cu", ".cpp", ".cc", ".cxx", ".c", ".so"}) {
      fs::path file = given / fs::path(name + ending).filename();
      if (std::error_code ignored; !fs::exists(file, ignored)) continue;
      if (device.is_cuda() || file.extension() != ".cu") return file;
      needs_gpu = file;
    }
  }
  return needs_gpu;
}

bool has_any_solution(const std::vector<std::string>& members, const fs::path& given, Device device) {
  return std::ranges::any_of(members, [&](const std::string& member) {
    try {
      return solution_in_set(harness::find_task(member, harness::installed_tasks()), given, device)
          .has_value();
    } catch (const InvalidArgument&) {
      return false;  // its own shard says what is wrong with it
    }
  });
}

int checked_draws(std::uint32_t given) {
  constexpr std::uint32_t kMostDraws = 4000;  // a draw's seed has 12 bits for its number
  if (given == 0 || given > kMostDraws)
    throw InvalidArgument("--draws: expected a number from 1 to " + std::to_string(kMostDraws));
  return static_cast<int>(given);
}

bool all_passed(const harness::Evaluation& evaluation) {
  return harness::summarize(evaluation.cases).passed == evaluation.cases.size();
}

// One run of the command: its device, and the files that it writes.
class Run {
 public:
  Run(const EvalOptions& options, bool is_set) : options_(&options) {
    const BenchOptions& bench = options.bench;
    if (bench.json) json_.emplace(*bench.json);
    if (bench.record) record_.emplace(*bench.record);
    if (is_set && record_ && !record_->is_folder())
      throw InvalidArgument("a set has a record for each task, so give --record a folder");
    if (options.resume && !options.trace)
      throw InvalidArgument("--resume needs the trace to resume from; give -o FILE");
    if (is_set && options.trace && !options.resume && fs::is_regular_file(*options.trace) &&
        fs::file_size(*options.trace) > 0)
      throw InvalidArgument("'" + *options.trace +
                            "' holds an earlier run; continue it with --resume, or remove it");
    if (options.trace) trace_.emplace(*options.trace, options.resume || is_set);
    session_ = session_options(options.subject, device_for(bench));
    session_.trusted = options.trusted;
    const bool standard = bench.effort.value_or(device().is_cuda() ? "standard" : "scan") == "standard";
    protocol_ = standard ? harness::kStandardEffort : harness::kScanEffort;
    if (bench.draws) protocol_.checked_draws = checked_draws(*bench.draws);
    workbench_.emplace(device(), protocol_, bench.seed.value_or(std::random_device()()));
  }

  [[nodiscard]] Device device() const { return session_.target.device; }

  harness::Evaluation evaluate(const harness::Task& task, const harness::Solution& solution) {
    for (const std::string& note : task.notes) {
      if (notes_.insert(note).second) std::cerr << "Note: " << printable(note) << ".\n";
    }
    const std::vector<harness::Case> cases = cases_for(task, options_->bench, device());
    std::optional<harness::ResultDigests> digests;
    if (trace_) digests.emplace(task, solution, session_, protocol_);
    std::vector<std::optional<harness::TracedResult>> earlier(cases.size());
    if (options_->resume) {
      std::ranges::transform(cases, earlier.begin(), [&](const harness::Case& spec) {
        const auto finished = trace_->earlier(spec, digests->of(spec, false));
        return finished ? finished : trace_->earlier(spec, digests->of(spec, true));
      });
    }
    const auto resumed = static_cast<std::size_t>(
        std::ranges::count_if(earlier, [](const auto& found) { return found.has_value(); }));
    fresh_ = resumed < cases.size();
    // A record has one seed and one set of ceilings, so its cases come from one run.
    if (fresh_ && record_) earlier.assign(cases.size(), std::nullopt);

    const harness::Table table(cases);
    std::optional<harness::Session> session;
    harness::Evaluation evaluation{.task = task,
                                   .device = device(),
                                   .properties = properties_of(device()),
                                   .protocol = protocol_,
                                   .solution = solution.info};
    if (fresh_) {
      evaluation = session.emplace(task, solution, session_, *workbench_).heading();
      show_build_failure(*session);
      std::cout << table.heading(evaluation) << std::flush;
    } else {
      evaluation.seed = earlier.back()->seed;
      evaluation.timer = earlier.back()->timer;
    }
    for (std::size_t index = 0; index < cases.size(); ++index) {
      const harness::CaseResult& result = evaluation.cases.emplace_back(
          earlier[index] ? earlier[index]->result : session->evaluate(cases[index]));
      const bool timed_out = result.verdict == harness::Verdict::timeout || result.task_timed_out;
      if (trace_ && !earlier[index])
        trace_->append(harness::trace_line(evaluation, result, digests->of(cases[index], timed_out)));
      if (fresh_ || result.verdict != harness::Verdict::passed)
        std::cout << table.row(result, evaluation.ceilings) << std::flush;
    }
    if (fresh_) std::cout << '\n';
    if (resumed > 0 && (!fresh_ || !record_))
      std::cout << resumed << " of " << cases.size() << " cases were in the trace already.\n";
    std::cout << harness::Table::summary(evaluation) << std::flush;
    return evaluation;
  }

  template <typename Results>
  void write_json(const Results& results) const {
    if (json_) json_->write(harness::to_json(results));
  }

  void write_record(const harness::Evaluation& evaluation) const {
    if (record_ && fresh_)
      std::cout << "record    " << printable(record_->write(records::record_of(evaluation)).string()) << '\n';
  }

 private:
  const EvalOptions* options_;
  std::optional<harness::OutputFile> json_;
  std::optional<records::Destination> record_;
  std::optional<harness::TraceFile> trace_;
  harness::SessionOptions session_;
  harness::Protocol protocol_;
  std::optional<harness::Workbench> workbench_;
  std::set<std::string> notes_;
  bool fresh_ = false;  // whether any case of the last task was run
};

ExitCode evaluate_one(const EvalOptions& options) {
  if (options.shard)
    throw InvalidArgument("--shard divides a folder of tasks; for some of one task's cases, use --case");
  const harness::Task task = in_mode(task_for(options.subject), options.bench.precision);
  refuse_shared_paths(options);
  std::optional<harness::Solution> solution;
  if (options.subject.solution) solution = harness::read_solution(*options.subject.solution);
  Run run(options, false);
  const DeviceScope scope(run.device());
  const harness::Evaluation evaluation =
      run.evaluate(task, solution ? *solution : harness::own_solution(task, run.device()));
  run.write_json(evaluation);
  run.write_record(evaluation);
  return all_passed(evaluation) ? ExitCode::passed : ExitCode::check_failed;
}

ExitCode evaluate_set(const EvalOptions& options, const std::vector<std::string>& members) {
  const harness::Shard shard = options.shard ? harness::parse_shard(*options.shard) : harness::Shard{};
  const std::optional<std::string>& given = options.subject.solution;
  if (given && !fs::is_directory(*given) && fs::path(*given).has_parent_path())
    throw InvalidArgument(
        "for a set, --solution is a folder of files named after the tasks, or the name of a file in each "
        "task's folder");
  refuse_shared_paths(options);
  std::vector<std::string> own;
  for (std::size_t index = 0; index < members.size(); ++index) {
    if (shard.holds(index)) own.push_back(members[index]);
  }
  Run run(options, true);
  const DeviceScope scope(run.device());
  std::vector<harness::Evaluation> evaluations;
  std::vector<harness::LeftOut> left_out;
  for (std::size_t index = 0; index < own.size(); ++index) {
    std::cout << '[' << index + 1 << '/' << own.size() << "] " << printable(own[index]) << '\n' << std::flush;
    const auto leave_out = [&](const std::exception& error) {
      std::cerr << "nearlight: " << printable(error.what()) << '\n';
      left_out.push_back({own[index], error.what(), true});
    };
    try {
      const harness::Task task = harness::find_task(own[index], harness::installed_tasks());
      const auto file = given ? solution_in_set(task, *given, run.device()) : std::nullopt;
      if (given && !file) {
        left_out.push_back({own[index], "no solution", false});
        continue;
      }
      evaluations.push_back(
          run.evaluate(in_mode(task, options.bench.precision),
                       file ? harness::read_solution(*file) : harness::own_solution(task, run.device())));
      run.write_record(evaluations.back());
    } catch (const harness::BuildFailure& failure) {
      std::cerr << harness::printable_lines(failure.output());
      leave_out(failure);
    } catch (const InvalidArgument& error) {
      leave_out(error);
    } catch (const fs::filesystem_error& error) {
      leave_out(error);
    }
    std::cout << '\n';
  }
  std::cout << harness::set_summary(evaluations, left_out) << std::flush;
  run.write_json(std::span<const harness::Evaluation>(evaluations));
  if (std::ranges::any_of(left_out, &harness::LeftOut::is_fault)) return ExitCode::bad_input;
  if (evaluations.empty() && given && !has_any_solution(members, *given, run.device()))
    throw InvalidArgument("no task has a solution in '" + *given + "'");
  return std::ranges::all_of(evaluations, all_passed) ? ExitCode::passed : ExitCode::check_failed;
}

}  // namespace

void show_build_failure(const harness::Session& session) {
  if (session.build_failure())
    std::cerr << harness::printable_lines(session.build_failure()->output()) << std::flush;
}

ExitCode evaluate(const EvalOptions& options) {
  const SubjectOptions& subject = options.subject;
  std::vector<std::string> members = options.set;
  if (members.empty() && subject.task && !subject.definition && !subject.workload) {
    for (const fs::path& folder : harness::find_set(*subject.task)) members.push_back(folder);
  }
  return members.empty() ? evaluate_one(options) : evaluate_set(options, members);
}

}  // namespace nearlight::cli
