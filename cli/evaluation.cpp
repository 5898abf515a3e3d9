#include "evaluation.hpp"

#include <algorithm>
#include <iostream>
#include <random>
#include <set>

#include "base/files.hpp"
#include "base/text.hpp"
#include "captured_stream.hpp"
#include "evaluation_outputs.hpp"
#include "jobs.hpp"
#include "judge/eval/score.hpp"
#include "judge/eval/selection.hpp"
#include "judge/solution/choice.hpp"
#include "judge/solution/description.hpp"
#include "judge/solution/task_code.hpp"
#include "results/json_report.hpp"
#include "results/table.hpp"
#include "set_members.hpp"
#include "task/catalog.hpp"
#include "task/flashinfer.hpp"
#include "task/python_problem.hpp"

namespace nearlight::cli {
namespace {

namespace fs = std::filesystem;
using harness::printable;

constexpr std::uint32_t kMostJobs = 256;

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

// In a set, --solution is a folder of files named after the tasks, or the name of a file in each task's
// folder.
std::vector<fs::path> solutions_in_set(const harness::Task& task, const fs::path& given) {
  if (fs::is_directory(given)) return harness::solutions_for(task, given);
  if (fs::exists(task.folder / given)) return {task.folder / given};
  return {};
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
class TaskRun {
 public:
  TaskRun(const EvalOptions& options, const std::set<std::string>& tasks, bool is_set)
      : options_(&options), outputs_(options, tasks, is_set) {
    const BenchOptions& bench = options.bench;
    session_ = session_options(options.subject, device_for(bench));
    session_.trusted = options.trusted;
    session_.in_set = is_set || options.workbench;
    if (bench.with_peers && bench.without_peers)
      throw InvalidArgument("give --peers or --no-peers, not both");
    if (bench.with_peers || bench.without_peers) session_.with_peers = bench.with_peers;
    const bool standard = bench.effort.value_or(device().is_cuda() ? "standard" : "scan") == "standard";
    protocol_ = standard ? harness::kStandardEffort : harness::kScanEffort;
    if (bench.draws) protocol_.checked_draws = checked_draws(*bench.draws);
    workbench_ = options.workbench ? options.workbench : std::make_shared<harness::Workbench>(device());
    workbench_->begin_run(protocol_, bench.seed.value_or(std::random_device()()));
  }

  [[nodiscard]] Device device() const { return session_.target.device; }

  [[nodiscard]] harness::Task with_cases(harness::Task outline) const {
    return harness::with_cases(std::move(outline), device(), session_.timeout_seconds,
                               !options_->subject.solution);
  }

  void share_by(const harness::Turns& turns) { workbench_->share_by(turns); }

  // Whether the last task had a case that was not in the trace.
  [[nodiscard]] bool ran_last_task() const { return ran_last_task_; }

  // The task's cases are dealt out to `parts` calls.
  void rehearse(const harness::Task& task, const harness::Solution& given, std::size_t part,
                std::size_t parts) {
    harness::SessionOptions options = session_;
    options.rehearses = true;
    harness::Session session(task, harness::suited_to(task, given), options, *workbench_);
    const std::vector<harness::Case> cases = cases_for(task, options_->bench, device());
    for (std::size_t index = part; index < cases.size(); index += parts) {
      for (const std::string& note : session.rehearse(cases[index]))
        std::cout << "     case " << cases[index].number << ": " << printable(note) << '\n';
    }
  }

  harness::Evaluation evaluate(const harness::Task& task, const harness::Solution& given) {
    const harness::Solution solution = harness::suited_to(task, given);
    for (const auto* notes : {&task.notes, &solution.notes}) {
      for (const std::string& note : *notes) {
        if (notes_.insert(note).second) std::cerr << "Note: " << printable(note) << ".\n";
      }
    }
    const std::vector<harness::Case> cases = cases_for(task, options_->bench, device());
    std::optional<harness::Resumption> resumption;
    if (outputs_.trace() != nullptr)
      resumption.emplace(task, solution, session_, protocol_, options_->bench.seed);
    std::vector<std::optional<harness::TracedResult>> earlier(cases.size());
    if (options_->resume) {
      std::ranges::transform(cases, earlier.begin(), [&](const harness::Case& spec) {
        return resumption->verdict_in(*outputs_.trace(), spec);
      });
    }
    // A record has one seed and one set of ceilings, so its cases come from one run.
    const std::optional<fs::path> recorded = record_among(earlier, task);
    if (outputs_.records() && !recorded) earlier.assign(cases.size(), std::nullopt);
    const auto resumed = static_cast<std::size_t>(
        std::ranges::count_if(earlier, [](const auto& found) { return found.has_value(); }));
    const bool fresh = ran_last_task_ = resumed < cases.size();

    const bool is_kept = fresh && (outputs_.records() || resumption);
    const std::string computation = is_kept ? harness::digest_of_computation(task, session_.target) : "";

    const harness::Table table(cases);
    std::optional<harness::Session> session;
    harness::Evaluation evaluation{.task = task,
                                   .device = device(),
                                   .properties = properties_of(device()),
                                   .protocol = protocol_,
                                   .solution = solution.info};
    if (fresh) {
      evaluation = session.emplace(task, solution, session_, *workbench_).heading();
      evaluation.computation = computation;
      show_build_failure(*session);
      std::cout << table.heading(evaluation) << std::flush;
    } else {
      evaluation.seed = earlier.back()->seed;
      evaluation.timer = earlier.back()->timer;
    }
    Json record;
    for (std::size_t index = 0; index < cases.size(); ++index) {
      const harness::CaseResult& result = evaluation.cases.emplace_back(
          earlier[index] ? earlier[index]->result : session->evaluate(cases[index]));
      if (!earlier[index]) {
        // A failure beside other jobs may be for want of memory, so only the run alone records it.
        if (index + 1 == cases.size() && (!workbench_->is_shared() || all_passed(evaluation)))
          record = outputs_.make_record(evaluation, *session);
        if (resumption) outputs_.write_trace_line(evaluation, *resumption, *session, record);
      }
      if (fresh || result.verdict != harness::Verdict::passed)
        std::cout << table.row(result, evaluation.ceilings) << std::flush;
    }
    if (fresh) std::cout << '\n';
    if (resumed > 0) std::cout << resumed << " of " << cases.size() << " cases were in the trace already.\n";
    std::cout << harness::Table::summary(evaluation) << std::flush;
    if (recorded) std::cout << "record    " << printable(recorded->string()) << '\n';
    outputs_.write_record(record);
    return evaluation;
  }

  template <typename... Results>
  void write_json(const Results&... results) {
    if (options_->bench.json) outputs_.write_json(harness::to_json(results...));
  }

  [[nodiscard]] ExitCode exit_code(bool passed) const {
    if (!outputs_.all_written()) return ExitCode::bad_input;
    return passed ? ExitCode::passed : ExitCode::check_failed;
  }

 private:
  // The record that an earlier run made of just these results, if it lies where this run's would go.
  [[nodiscard]] std::optional<fs::path> record_among(
      const std::vector<std::optional<harness::TracedResult>>& earlier, const harness::Task& task) const {
    const auto of_one_run = [&](const auto& found) { return found && found->seed == earlier.front()->seed; };
    if (!outputs_.records() || !std::ranges::all_of(earlier, of_one_run)) return std::nullopt;
    return outputs_.records()->find(task.title(), earlier.back()->provenance.record, earlier.size());
  }

  const EvalOptions* options_;
  EvaluationOutputs outputs_;
  harness::SessionOptions session_;
  harness::Protocol protocol_;
  std::shared_ptr<harness::Workbench> workbench_;
  std::set<std::string> notes_;
  bool ran_last_task_ = false;
};

ExitCode evaluate_one(const EvalOptions& options) {
  if (options.shard)
    throw InvalidArgument("--shard divides a folder of tasks; for some of one task's cases, use --case");
  const harness::Task task = in_mode(
      task_for(options.subject, options.bench.device, options.workbench != nullptr), options.bench.precision);
  std::optional<harness::Solution> solution;
  if (options.subject.solution) solution = harness::read_solution(*options.subject.solution);
  TaskRun run(options, {task.title()}, false);
  const DeviceScope scope(run.device());
  const harness::Evaluation evaluation =
      run.evaluate(task, solution ? *solution : harness::default_solution(task, run.device()));
  run.write_json(evaluation);
  if (options.on_result) options.on_result(evaluation);
  for (const harness::CaseResult& result : evaluation.cases) {
    if (result.task_crashed) throw InvalidArgument(result.message);
  }
  return run.exit_code(all_passed(evaluation));
}

using Action = std::function<void(const harness::Task&, const harness::Solution&)>;

// Calls `action` with a set's member, or says why not.
std::optional<harness::LeftOut> with_member(const EvalOptions& options, const TaskRun& run,
                                            const std::string& member, const Action& action) {
  const auto fault = [&](const std::exception& error) {
    std::cerr << "nearlight: " << printable(error.what()) << '\n';
    return harness::LeftOut{member, error.what(), true};
  };
  try {
    const std::optional<std::string>& given = options.subject.solution;
    const auto [name, precision] = name_and_precision(member, options.bench.precision);
    harness::Task task = harness::find_outline(name);
    const std::vector<fs::path> files = given ? solutions_in_set(task, *given) : std::vector<fs::path>();
    if (given && files.empty()) return harness::LeftOut{member, "no solution", false};
    task = run.with_cases(std::move(task));
    const std::optional<harness::Solution> solution =
        given ? harness::choose_solution(files, run.device()) : harness::default_solution(task, run.device());
    // Where none suits the device, the session says so.
    action(in_mode(task, precision), solution ? *solution : harness::read_solution(files.front()));
    return std::nullopt;
  } catch (const harness::BuildFailure& failure) {
    std::cerr << harness::printable_lines(failure.output());
    return fault(failure);
  } catch (const harness::NoWorkload&) {
    return harness::LeftOut{member, "no workload", false};
  } catch (const InvalidArgument& error) {
    return fault(error);
  } catch (const fs::filesystem_error& error) {
    return fault(error);
  }
}

std::vector<std::string> own_members(const EvalOptions& options, const std::vector<std::string>& members) {
  const harness::Shard shard = options.shard ? harness::parse_shard(*options.shard) : harness::Shard{};
  const std::optional<std::string>& given = options.subject.solution;
  if (given && !fs::is_directory(*given) && fs::path(*given).has_parent_path())
    throw InvalidArgument(
        "for a set, --solution is a folder of files named after the tasks, or the name of a file in each "
        "task's folder");
  std::vector<std::string> own;
  for (std::size_t index = 0; index < members.size(); ++index) {
    if (shard.holds(index)) own.push_back(members[index]);
  }
  return own;
}

// What a job would say of the device and the flags, its parent says once.
TaskRun run_for_job(const EvalOptions& options) {
  const CapturedStream unsaid(std::cerr);
  return {options, {}, true};
}

ExitCode prepare_set(const EvalOptions& options, const std::vector<std::string>& members) {
  if (options.trace || options.bench.json || options.bench.record)
    throw InvalidArgument("--prepare has no results; leave out -o, --json and --record");
  const std::vector<Portion> portions = portions_to_prepare(own_members(options, members));
  std::vector<std::string> names(portions.size());
  std::ranges::transform(portions, names.begin(), &Portion::member);
  const Jobs jobs(names);
  jobs.run(options.jobs.value_or(usable_cores()), [&] {
    TaskRun run = run_for_job(options);
    const DeviceScope scope(run.device());
    jobs.take_items([&](std::size_t item) {
      with_member(options, run, names[item],
                  [&](const harness::Task& task, const harness::Solution& solution) {
                    run.rehearse(task, solution, portions[item].first, portions[item].parts);
                  });
    });
  });
  const TaskRun checks_the_flags(options, {}, true);
  if (!jobs.all_done()) std::cerr << "A job ended early; what it left will be built when it is needed.\n";
  return ExitCode::passed;
}

// The jobs leave their verdicts in the trace. Returns the options under which a run takes them from there,
// and judges alone whatever they could not.
EvalOptions after_jobs(EvalOptions options, const std::vector<std::string>& members,
                       const std::set<std::string>& titles, const fs::path& scratch) {
  const EvaluationOutputs checks_the_paths(options, titles, true);
  const harness::TraceFile* trace = checks_the_paths.trace();
  if (trace != nullptr && !trace->can_be_shared())
    throw InvalidArgument("with --jobs, -o must be a new file or a trace");
  if (trace == nullptr) options.trace = scratch / "trace.jsonl";
  // Only lines with this seed will count.
  if (!std::exchange(options.resume, true))
    options.bench.seed = options.bench.seed.value_or(std::random_device()());

  EvalOptions for_jobs = options;
  for_jobs.bench.json.reset();
  const std::vector<std::string> names = longest_first(members);
  const Jobs jobs(names);
  const harness::Turns turns;
  jobs.run(*options.jobs, [&] {
    turns.join();
    TaskRun run = run_for_job(for_jobs);
    run.share_by(turns);
    const DeviceScope scope(run.device());
    jobs.take_items([&](std::size_t item) {
      with_member(for_jobs, run, names[item], std::bind_front(&TaskRun::evaluate, &run));
      std::cout << '\n';
      synchronize(run.device());  // a job whose GPU a kernel has broken must make way for a new one
    });
    turns.leave();
  });
  return options;
}

ExitCode evaluate_set(EvalOptions options, const std::vector<std::string>& members) {
  const std::vector<std::string> own = own_members(options, members);
  std::set<std::string> titles;
  if (options.bench.json) {
    for (const harness::Task& task : readable_tasks(own, options.bench.precision))
      titles.insert(task.title());
  }
  const bool has_jobs = options.jobs.value_or(1) > 1;
  std::optional<harness::ScratchFolder> scratch;
  if (has_jobs) options = after_jobs(options, own, titles, scratch.emplace().path());
  TaskRun run(options, titles, true);
  const DeviceScope scope(run.device());
  std::vector<harness::Evaluation> evaluations;
  std::vector<harness::LeftOut> left_out;
  const auto judge = [&](const std::string& member) {
    const auto reason =
        with_member(options, run, member, [&](const harness::Task& task, const harness::Solution& solution) {
          evaluations.push_back(run.evaluate(task, solution));
        });
    if (reason) left_out.push_back(*reason);
    return !reason;
  };
  for (std::size_t index = 0; index < own.size(); ++index) {
    const std::string name = printable(label_of(own[index]));
    if (!has_jobs) {
      std::cout << '[' << index + 1 << '/' << own.size() << "] " << name << '\n' << std::flush;
      judge(own[index]);
      std::cout << '\n';
      continue;
    }
    std::optional<CapturedStream> output(std::cout);
    const bool is_news = judge(own[index]) && run.ran_last_task();
    const std::string text = output->text();
    output.reset();
    if (is_news) std::cout << "[alone] " << name << '\n' << text << '\n' << std::flush;
  }
  const std::optional<std::string>& given = options.subject.solution;
  const auto problems = static_cast<std::size_t>(std::ranges::count_if(own, harness::is_kernelbench_problem));
  const std::vector<harness::FastShare> fast_p = harness::fast_shares(evaluations, problems);
  std::cout << harness::set_summary(evaluations, left_out) << harness::fast_p_line(fast_p) << std::flush;
  run.write_json(std::span<const harness::Evaluation>(evaluations), fast_p);
  if (std::ranges::any_of(left_out, &harness::LeftOut::is_fault)) return ExitCode::bad_input;
  const auto has_solution = [&](const harness::Task& task) {
    return !solutions_in_set(task, *given).empty();
  };
  if (evaluations.empty() && given && std::ranges::none_of(readable_tasks(members, "accurate"), has_solution))
    throw InvalidArgument("no task has a solution in '" + *given + "'");
  if (evaluations.empty() && !given && !own.empty() && readable_tasks(members, "accurate").empty())
    throw InvalidArgument("no definition has a workload");
  return run.exit_code(std::ranges::all_of(evaluations, all_passed));
}

}  // namespace

std::vector<Option> run_flags(EvalOptions& options) {
  return {
      {"-o,--output", "FILE", "Also add a line to this SOL-ExecBench trace as each case ends",
       &options.trace},
      {"--resume", "", "Skip the cases whose verdicts in the trace still hold", &options.resume},
      {"--shard", "I/N", "Of several tasks, only every Nth from the Ith; 0 is the same as N", &options.shard},
      {"--jobs", "N", "Check this many tasks at once; each has the device to itself while it is timed",
       &options.jobs},
      {"--prepare", "", "Judge nothing: only build and compile, on all cores, for a later run",
       &options.prepare},
  };
}

void show_build_failure(const harness::Session& session) {
  if (session.build_failure())
    std::cerr << harness::printable_lines(session.build_failure()->output()) << std::flush;
}

ExitCode evaluate(const EvalOptions& options) {
  const SubjectOptions& subject = options.subject;
  std::vector<std::string> members = options.set;
  if (members.empty() && subject.task && !subject.definition && !subject.workload) {
    for (const fs::path& member : harness::find_problems(*subject.task)) members.push_back(member);
  }
  if (options.jobs && (*options.jobs == 0 || *options.jobs > kMostJobs))
    throw InvalidArgument("--jobs: expected a number from 1 to " + std::to_string(kMostJobs));
  if (!options.prepare) return members.empty() ? evaluate_one(options) : evaluate_set(options, members);
  if (members.empty() && !options.trusted) throw InvalidArgument("--prepare is for a folder of tasks");
  return prepare_set(options, members.empty() ? std::vector{subject.task.value()} : members);
}

}  // namespace nearlight::cli
