#include "judge/eval/evaluator.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>
#include <limits>
#include <random>

#include "judge/child/spares.hpp"
#include "judge/eval/case_peers.hpp"
#include "judge/eval/failure.hpp"
#include "judge/eval/reference_probe.hpp"
#include "judge/eval/score.hpp"

namespace nearlight::harness {
namespace {

using Checks = std::vector<ResultCheck>;
using Clock = std::chrono::steady_clock;

// Every timed call is checked as long as a check is this cheap. Otherwise one in kCheckedAtRandom is, and the
// last, and each that is the fastest so far: a call that shirks its work to save time gives itself away.
constexpr std::chrono::milliseconds kCheapCheck{2};
constexpr unsigned kCheckedAtRandom = 8;

// A slow baseline, such as a loop over a library's calls, is known well enough after this long.
constexpr double kEnoughBaselineUs = 200'000;
constexpr std::size_t kLongestBaselineTimeline = 64;
// One whose best timed call takes this many times another's median will not be the fastest.
constexpr double kHopelessRatio = 2;
constexpr double kNever = std::numeric_limits<double>::infinity();

// A result of a few values may come out alike in several draws by chance.
constexpr int kDrawsToSeeAChange = 10;

constexpr std::string_view kSolPasses = "; SOL-ExecBench's harness would have passed it";

// A shape that was right for other values has been miscomputed, like a count of runs, rather than misread.
void require_shape(const ArgumentSpec& given, const ArgumentSpec& wanted, bool was_right) {
  if (given.shape != wanted.shape) {
    throw Failure(was_right ? Verdict::wrong : Verdict::wrong_shape,
                  fmt::format("{}: expected the shape {}, but it is {}", wanted.name, to_string(wanted.shape),
                              to_string(given.shape)));
  }
}

void require_dtype(const ArgumentSpec& given, const ArgumentSpec& wanted) {
  if (dtype_name(given) != dtype_name(wanted)) {
    throw Failure(Verdict::wrong_dtype, fmt::format("{}: expected {}, but it is {}", wanted.name,
                                                    dtype_name(wanted), dtype_name(given)));
  }
}

const ResultCheck* first_failure(const Checks& checks) {
  const auto found =
      std::ranges::find_if(checks, [](const ResultCheck& one) { return !one.failure.empty(); });
  return found == checks.end() ? nullptr : &*found;
}

// An input may have gaps or repeats in memory, and is then compared as the row of all that it spans.
TensorView dense_view(const Arguments& inputs, std::size_t index) {
  TensorView view = inputs.view(index);
  const auto span = static_cast<std::int64_t>(bytes_of(inputs.specs()[index]) / size_of(view.dtype));
  if (span != view.elements()) {
    view.shape = {span};
    view.strides = {1};
  }
  return view;
}

class CaseJudge {
 public:
  CaseJudge(CaseResult& result, Examiner& examiner, Runner& solution, const Bench& bench,
            std::span<Peer> peers)
      : result_(&result),
        spec_(&result.spec),
        examiner_(&examiner),
        solution_(&solution),
        bench_(&bench),
        peers_(peers) {}

  void evaluate() {
    require_room(*spec_, bench_->device);
    checker_.emplace(bench_->device, bench_->stream);
    solution_->begin_case();
    as_task([&] { examiner_->begin_case(*spec_); });
    probe_.emplace(*spec_, *examiner_, *checker_, *bench_);
    for (int number = 1; number <= bench_->protocol.checked_draws; ++number) {
      occasion_ = "draw " + std::to_string(number);
      check_draw({});
      if (++result_->draws_passed == 1 && spec_->timed) peers_.start();
    }
    for (const std::string& regime : spec_->regimes) {
      occasion_ = "the regime '" + regime + "'";
      check_draw(regime);
    }
    warn_of_steady_results();
    if (spec_->timed) {
      occasion_ = "a warm-up call";
      draw(true);
      examiner_->await_baseline(bench_->turns != nullptr);
      peers_.make_first_calls(*drawn_, spec_->outputs);
      if (bench_->spares != nullptr) bench_->spares->await();
      const Turns::Alone alone(bench_->turns);
      if (bench_->watch != nullptr) bench_->watch->begin();
      const Timing timing = time_solution();
      occasion_.clear();
      result_->log += solution_->end_case();
      time_baselines(timing);
      refuse_impossible(timing.median_us);
      result_->timing = timing;
      if (bench_->watch != nullptr) result_->disturbances = bench_->watch->end();
    }
    result_->verdict = Verdict::passed;
  }

  [[nodiscard]] const std::string& occasion() const { return occasion_; }

 private:
  // What goes wrong in the task's own code is not the solution's fault.
  template <typename Action>
  std::invoke_result_t<Action> as_task(Action action) {
    try {
      return action();
    } catch (const OutOfMemory&) {
      throw;
    } catch (const RefusedResults&) {
      throw;
    } catch (const RoleCrash& crash) {
      result_->task_crashed = true;
      throw Failure(Verdict::invalid_reference, crash.what());
    } catch (const Error& error) {
      result_->task_timed_out = verdict_of(error) == Verdict::timeout;
      throw Failure(Verdict::invalid_reference, std::string("the task's own code failed: ") + error.what());
    }
  }

  void draw(bool for_timing, const std::string& regime = {}) {
    const std::uint64_t seed = bench_->seed ^ (std::uint64_t{spec_->number} << 44U) ^ (++draws_ << 32U);
    drawn_ = as_task([&] { return &examiner_->draw({seed, for_timing, regime}); });
    for_timing_ = for_timing;
    in_regime_ = !regime.empty();
  }

  void expect() {
    expected_ = as_task([&] { return examiner_->expect(); });
    if (expected_.counted_flops > 0) result_->spec.flops = expected_.counted_flops;
  }

  void check_draw(const std::string& regime) {
    draw(false, regime);
    expect();
    if (draws_ == 1) {
      // Numbers that it draws from a seed of its own, or never uses, do no harm.
      if (expected_.drew_random_numbers && as_task([&] { return probe_->changes_when_repeated(expected_); }))
        throw Failure(Verdict::invalid_reference, "the reference draws random numbers; make them an input");
      warn_of_weak_gate();
    }
    solution_->call(*drawn_, spec_->outputs, false);
    result_->workspace_bytes = solution_->workspace_bytes();
    check_solution();
    probe_->see(expected_);
  }

  void warn_of_weak_gate() {
    for (std::size_t index = 0; index < spec_->outputs.size(); ++index) {
      const auto gate = spec_->gate_of(index);
      if (!gate) continue;
      if (const auto constant = checker_->constant_within(*gate, expected_.results->view(index))) {
        result_->warnings.push_back(
            fmt::format("the task's tolerance is too loose for {}: {} would be within it",
                        spec_->outputs[index].name, *constant));
      }
    }
  }

  void warn_of_steady_results() {
    occasion_.clear();
    // Inputs that never change have a warning of their own.
    const auto seems_steady = [&] {
      return !probe_->steady_results().empty() && !examiner_->repeated_itself();
    };
    while (draws_ < kDrawsToSeeAChange && seems_steady()) {
      draw(false);
      expect();
      probe_->see(expected_);
    }
    if (!seems_steady()) return;
    for (const std::size_t index : probe_->steady_results()) {
      result_->warnings.push_back(
          fmt::format("the reference's {} ignores the inputs, or the tolerance hides them: one draw's would "
                      "pass in every other",
                      spec_->outputs[index].name));
    }
  }

  // Throws for a wrong form or a foul, and returns how the values fared: the results, the measures, and then
  // the inputs that the reference updates.
  Checks check(Runner& runner) {
    const Arguments& results = runner.results();
    // SOL-ExecBench takes what the reference returns for the contract.
    const Specs& wanted = spec_->gate.sol ? expected_.results->specs() : spec_->outputs;
    if (results.specs().size() != wanted.size()) throw Error("it gave the wrong number of results");
    for (std::size_t index = 0; index < wanted.size(); ++index) {
      require_shape(results.specs()[index], wanted[index], result_->draws_passed > 0);
      if (!has_last_word()) require_dtype(results.specs()[index], wanted[index]);
    }
    const std::vector<std::string> changed = runner.inspect();
    if (has_last_word()) return {ask_problems_check(results)};

    Checks checks;
    for (std::size_t index = 0; index < wanted.size(); ++index) {
      if (spec_->gate_of(index)) checks.push_back(check_result(results, index));
    }
    for (const std::string& name : changed) {
      if (!is_updated(name))
        throw Failure(Verdict::foul, "it changed its input " + name + note_on_sol(checks));
    }
    if (!spec_->gate.measures.empty()) {
      const Arguments* values = as_task([&] { return &examiner_->measure(results); });
      for (std::size_t index = 0; index < spec_->gate.measures.size(); ++index)
        checks.push_back(checker_->check(spec_->gate.measures[index], values->view(index)));
    }
    if (expected_.changed_inputs.empty() || !spec_->gate.compares()) return checks;
    const Arguments& inputs = runner.inputs();
    for (std::size_t index = 0; index < spec_->inputs.size(); ++index) {
      const std::string& name = spec_->inputs[index].name;
      if (!is_updated(name)) continue;
      checks.push_back(checker_->check(name + ", an input that the reference updates",
                                       dense_view(inputs, index), dense_view(*expected_.inputs, index),
                                       spec_->gate_of_input(index), drawn_->view(index).data));
    }
    return checks;
  }

  // Whether a problem's own check alone says what is right. Its outputs' memory is among its inputs.
  [[nodiscard]] bool has_last_word() const { return spec_->gate.sol && !spec_->gate.compares(); }

  ResultCheck ask_problems_check(const Arguments& results) {
    const Measure& measure = spec_->gate.measures.front();
    const auto ask = [&](const Arguments& about) {
      return as_task([&] {
        ResultCheck check = checker_->check(measure, examiner_->measure(about).view(0));
        if (!check.failure.empty()) check.failure = measure.name + ": " + examiner_->objection();
        return check;
      });
    };
    ResultCheck check = ask(results);
    if (check.failure.empty()) return check;
    if (const std::string failure = ask(*expected_.results).failure; !failure.empty())
      throw Failure(Verdict::invalid_reference, "the reference itself fails " + failure);
    return check;
  }

  [[nodiscard]] bool is_updated(const std::string& input) const {
    return std::ranges::count(expected_.changed_inputs, input) > 0;
  }

  ResultCheck check_result(const Arguments& results, std::size_t index) {
    const std::string& name = spec_->outputs[index].name;
    const Gate gate = *spec_->gate_of(index);
    const auto first = std::ranges::find(drawn_->specs(), name, &ArgumentSpec::name);
    const bool counts_changes = spec_->outputs[index].in_place && (gate.of_change || gate.codes);
    ResultCheck check = checker_->check(
        name, results.view(index), expected_.results->view(index), gate,
        counts_changes ? drawn_->view(static_cast<std::size_t>(first - drawn_->specs().begin())).data
                       : nullptr);
    // A regime may well make a small result NaN throughout.
    if (check.reference_is_void && !in_regime_) {
      throw Failure(Verdict::invalid_reference,
                    "the reference's " + name + " is all NaN or infinite; do the inputs suit it?");
    }
    if (!check.is_only_far) return check;
    try {
      if (probe_->is_excused(check, index, *drawn_, expected_)) check.failure.clear();
    } catch (const Error&) {
      // The reference refuses nudged inputs, so nothing excuses the result, and the draw is gone.
      throw Failure(Verdict::wrong, check.failure);
    }
    if (check.failure.empty()) check.by_sol = ResultCheck::Sol::passes;
    return check;
  }

  // For a failure that only Nearlight's own rules make.
  [[nodiscard]] std::string note_on_sol(const Checks& checks) const {
    if (!spec_->gate.sol || spec_->gate.sol->format != Format::sol_execbench || checks.empty()) return {};
    if (for_timing_) return std::string(kSolPasses) + ", as it checks no timed call";
    const ResultCheck::Sol worst = std::ranges::min(checks, {}, &ResultCheck::by_sol).by_sol;
    if (worst == ResultCheck::Sol::fails) return {};
    return std::string(kSolPasses) + (worst == ResultCheck::Sol::passes
                                          ? ""
                                          : " if the cause is that its outputs start as zeros there");
  }

  // No solution can match a reference that does not match itself.
  void blame_unrepeatable_reference() {
    std::optional<std::string> name;
    try {
      if (spec_->gate.compares()) name = probe_->unrepeatable_result(expected_);
    } catch (const Error&) {
      return;  // it ran once, and that verdict stands
    }
    if (!name) return;
    throw Failure(
        Verdict::invalid_reference,
        "the reference's " + *name +
            " fails the gate against another run on the same inputs; if it draws random numbers, make "
            "them an input");
  }

  void check_solution() {
    const Checks checks = check(*solution_);
    result_->checks.resize(checks.size());
    for (std::size_t index = 0; index < checks.size(); ++index) {
      const ResultCheck before = result_->checks[index];
      ResultCheck& worst = result_->checks[index] = checks[index];
      worst.relative_l2 = std::max(worst.relative_l2, before.relative_l2);
      worst.largest_error = std::max(worst.largest_error, before.largest_error);
      worst.largest_relative = std::max(worst.largest_relative, before.largest_relative);
    }
    if (const ResultCheck* failed = first_failure(checks)) {
      blame_unrepeatable_reference();
      throw Failure(Verdict::wrong, failed->failure + note_on_sol(checks));
    }
  }

  Timing time_solution() {
    const Protocol& protocol = bench_->protocol;
    for (int done = 0; done < protocol.warmup_calls; ++done) solution_->call(*drawn_, spec_->outputs, true);

    std::mt19937_64 lots(bench_->seed + spec_->number);
    std::vector<Sample> samples;
    double fastest = std::numeric_limits<double>::infinity();
    Clock::duration cheapest_check = Clock::duration::max();
    for (int number = 1; number <= protocol.timed_calls; ++number) {
      const bool last = number == protocol.timed_calls;
      occasion_ = last ? "the last timed call" : "timed call " + std::to_string(number);
      draw(true);
      const double us = samples.emplace_back(solution_->call(*drawn_, spec_->outputs, true)).us;
      if (bench_->watch != nullptr) bench_->watch->look();
      if (!(us > 0))
        throw Failure(Verdict::foul, "the timer gave no time, so it may have been tampered with");
      if (lots() % kCheckedAtRandom == 0 || last || us < fastest || cheapest_check < kCheapCheck) {
        const auto start = Clock::now();
        expect();
        check_solution();
        cheapest_check = std::min(cheapest_check, Clock::now() - start);
      }
      fastest = std::min(fastest, us);
    }
    return solution_->timing_of(std::move(samples));
  }

  // A baseline answers to the same gate, but its faults are not the solution's. It is the task's own code, so
  // one draw serves all its calls.
  Timing time_baseline(Runner& baseline, bool is_checked) {
    baseline.begin_case();
    const Arguments& drawn = *baseline.hold(*drawn_);
    const auto repeat = [&](int most, int fewest, double enough_us, double hopeless_us) {
      std::vector<Sample> taken;
      double us = 0;
      double best = kNever;
      for (int done = 0; done < most && (done < fewest || (us < enough_us && best <= hopeless_us)); ++done) {
        // Taking the first one's results also notes which threads it has.
        taken.push_back(done == 0 ? baseline.call(drawn, spec_->outputs, true)
                                  : baseline.repeat(drawn, spec_->outputs));
        us += taken.back().us;
        best = std::min(best, taken.back().us);
      }
      return taken;
    };
    repeat(bench_->protocol.warmup_calls, 1, kEnoughBaselineUs / 2, kNever);  // it may be slow only at first
    Timing timing = baseline.timing_of(
        repeat(bench_->protocol.timed_calls, kScanEffort.timed_calls, kEnoughBaselineUs,
               result_->baseline ? kHopelessRatio * result_->baseline->median_us : kNever));
    const Checks checks = is_checked ? check(baseline) : Checks{};
    if (const ResultCheck* failed = first_failure(checks)) throw Failure(Verdict::wrong, failed->failure);
    return timing;
  }

  // The task's own baseline comes last, since it may be the reference, and then overwrites what is expected.
  void time_baselines(const Timing& of_solution) {
    std::string fastest;
    const auto offer = [&](Timing timing, const std::string& name) {
      if (result_->baseline && result_->baseline->median_us <= timing.median_us) return;
      timing.timeline.resize(std::min(timing.timeline.size(), kLongestBaselineTimeline));
      result_->baseline = std::move(timing);
      fastest = name;
    };
    if (bench_->solution_is_a_baseline) offer(of_solution, "the solution itself");
    peers_.for_each(
        [&](const std::string& name, Runner& peer) { offer(time_baseline(peer, true), "the peer " + name); });
    std::vector<std::string> notes = peers_.notes();
    bool may_be_crowded_out = peers_.may_be_crowded_out();
    try {
      if (Runner* baseline = examiner_->baseline())
        offer(time_baseline(*baseline, !examiner_->baseline_is_reference()), "the task's own");
    } catch (const Crash& crash) {
      result_->task_crashed = !examiner_->baseline_is_reference();
      notes.push_back(std::string("the baseline gets no time: ") + RoleCrash("baseline", crash).what());
      may_be_crowded_out = true;
    } catch (const Error& error) {
      notes.push_back(std::string("the baseline gets no time: ") + error.what());
      may_be_crowded_out = may_be_crowded_out || may_come_from_crowding(error);
    }
    if ((!peers_.empty() || bench_->solution_is_a_baseline) && result_->baseline)
      notes.insert(notes.begin(), "the fastest baseline is " + fastest);
    result_->message = fmt::format("{}", fmt::join(notes, "; "));
    // A slower baseline would flatter the solution, so the case is left for when it has the device to itself.
    if (bench_->turns != nullptr && may_be_crowded_out) throw Error(result_->message);
  }

  void refuse_impossible(double us) {
    const double least = least_possible_us(*spec_, bench_->ceilings, properties_of(bench_->device));
    if (us >= least) return;
    if (result_->baseline && result_->baseline->median_us < least) {
      result_->warnings.emplace_back(
          "the task credits more bytes or flops than even its baseline can have handled");
      return;
    }
    throw Failure(
        Verdict::foul,
        fmt::format("a time of {:.3g} µs is refused: the device's peak rates rule out any under {:.3g} µs",
                    us, least));
  }

  CaseResult* result_;
  const Case* spec_;
  Examiner* examiner_;
  Runner* solution_;
  const Bench* bench_;
  CasePeers peers_;
  std::optional<Checker> checker_;
  std::optional<ReferenceProbe> probe_;
  std::string occasion_;
  std::uint64_t draws_ = 0;
  bool for_timing_ = false;  // these two are of the last draw
  bool in_regime_ = false;
  const Arguments* drawn_ = nullptr;
  Expectation expected_;
};

}  // namespace

Evaluation begin_evaluation(const Task& task, const Bench& bench) {
  return {.task = task,
          .device = bench.device,
          .properties = properties_of(bench.device),
          .protocol = bench.protocol,
          .seed = bench.seed,
          .timer = bench.timer->name(),
          .timer_caveat = bench.timer->caveat(),
          .baseline = bench.device.is_cuda() ? task.cuda_baseline : task.cpu_baseline,
          .ceilings = bench.ceilings};
}

CaseResult evaluate_case(const Case& spec, Examiner& examiner, Runner& solution, const Bench& bench,
                         std::span<Peer> peers) {
  const DeviceScope scope(bench.device);
  CaseResult result{.spec = spec};
  CaseJudge judge(result, examiner, solution, bench, peers);
  try {
    judge.evaluate();
  } catch (const Error& error) {
    result.verdict = verdict_of(error);
    // A check may fail for want of memory, so the results are not called wrong before it has run alone.
    if (bench.turns != nullptr && result.verdict == Verdict::wrong && may_come_from_crowding(error))
      result.verdict = Verdict::error;
    // The first call of all is where a solution that cannot run fails, and needs no mention.
    const bool at_once = result.draws_passed == 0 && result.verdict != Verdict::wrong;
    result.message = (at_once || judge.occasion().empty() ? "" : judge.occasion() + ": ") + error.what();
    result.baseline.reset();
  }
  result.log += solution.end_case();
  examiner.end_case();
  result.bound_us = bound_us(result.spec, bench.ceilings);
  return result;
}

CaseResult evaluate_case(const Case& spec, const TaskCode& code, const Bench& bench) {
  LocalRunner solution(code.solution, bench.device, bench.stream, bench.timer);
  return evaluate_case(spec, *make_examiner(code, bench), solution, bench);
}

}  // namespace nearlight::harness
