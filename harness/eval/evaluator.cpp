#include "eval/evaluator.hpp"

#include <algorithm>

#include "eval/arguments.hpp"
#include "eval/score.hpp"
#include "nearlight/error.hpp"

namespace nearlight::harness {
namespace {

using Checks = std::vector<ResultCheck>;

std::vector<ArgumentSpec> reference_specs(std::vector<ArgumentSpec> outputs) {
  for (ArgumentSpec& spec : outputs) spec.dtype = spec.widen ? widened(spec.dtype) : spec.dtype;
  return outputs;
}

// The inputs, then the first values of the outputs that are updated in place.
std::vector<ArgumentSpec> drawn_specs(const Case& spec) {
  std::vector<ArgumentSpec> specs = spec.inputs;
  std::ranges::copy_if(spec.outputs, std::back_inserter(specs), &ArgumentSpec::in_place);
  return specs;
}

std::vector<ArgumentSpec> measure_specs(const Gate& gate) {
  std::vector<ArgumentSpec> specs;
  specs.reserve(gate.measures.size());
  for (const Measure& measure : gate.measures)
    specs.push_back({measure.name, DType::f64, measure.shape, row_major_strides(measure.shape)});
  return specs;
}

// A case's memory, allocated once, and the steps that work on it.
class CaseRunner {
 public:
  CaseRunner(const Case& spec, const TaskCode& code, const Bench& bench)
      : spec_(&spec),
        code_(&code),
        bench_(&bench),
        drawn_(drawn_specs(spec), bench.device),
        inputs_(spec.inputs, bench.device, places_needed(bench.protocol)),
        outputs_(spec.outputs, bench.device),
        expected_(code.reference ? reference_specs(spec.outputs) : std::vector<ArgumentSpec>{}, bench.device),
        measures_(measure_specs(spec.gate), bench.device),
        checker_(bench.device, bench.stream) {
    if (spec.gate.compares() && !code.reference) throw InvalidArgument("the task has no reference");
    if (!spec.gate.measures.empty() && !code.check) throw InvalidArgument("the task has no check");
    const std::vector<DLTensor> seen = seen_by_check();
    workspace_ = Buffer(
        bench.device,
        std::max({code.inputs.workspace_bytes(maker_call()),
                  code.reference ? code.reference->workspace_bytes(reference_call()) : 0,
                  code.check ? code.check->workspace_bytes({seen, measures_.tensors(), context(0)}) : 0,
                  code.baseline ? workspace_bytes(*code.baseline) : 0, workspace_bytes(code.solution)}));
  }

  [[nodiscard]] std::size_t workspace_bytes(const Program& program) const {
    return program.workspace_bytes({inputs_.tensors(), outputs_.tensors(), context(0)});
  }

  // Makes new inputs and their expected results.
  void draw(int number, bool for_timing) {
    Call maker = maker_call();
    maker.context.seed =
        bench_->seed ^ (std::uint64_t{spec_->number} << 44U) ^ (static_cast<std::uint64_t>(number) << 32U);
    maker.context.for_timing = for_timing ? 1 : 0;
    code_->inputs.run(maker);
    synchronize(bench_->device);
    if (!code_->reference) return;
    // Not the results' poison: an element that neither side writes must not match.
    expected_.fill(0, bench_->stream);
    start_in_place(expected_);
    code_->reference->run(reference_call());
    synchronize(bench_->device);
  }

  void call_once(const Program& program) {
    const std::size_t bytes = workspace_bytes(program);
    prepare(bytes);
    call(program, bytes);
    synchronize(bench_->device);
  }

  Timing time(const Program& program) {
    const std::size_t bytes = workspace_bytes(program);
    return measure(*bench_->timer, bench_->protocol, [&] { prepare(bytes); }, [&] { call(program, bytes); });
  }

  [[nodiscard]] Checks check_last_call() const {
    Checks checks;
    for (std::size_t index = 0; index < spec_->outputs.size(); ++index) {
      const ArgumentSpec& output = spec_->outputs[index];
      if (!spec_->gate.compares() || !output.compare) continue;
      Gate gate = spec_->gate;
      if (output.limit) gate.relative_l2 = output.limit;
      checks.push_back(checker_.check(output.name, outputs_.view(index), expected_.view(index), gate));
    }
    if (spec_->gate.measures.empty()) return checks;
    measures_.fill(kPoison, bench_->stream);
    code_->check->run({seen_by_check(), measures_.tensors(), context(workspace_.bytes())});
    for (std::size_t index = 0; index < spec_->gate.measures.size(); ++index)
      checks.push_back(checker_.check(spec_->gate.measures[index], measures_.view(index)));
    return checks;
  }

 private:
  // The solution never meets an address twice.
  static std::size_t places_needed(const Protocol& protocol) {
    return static_cast<std::size_t>(protocol.checked_draws) + protocol.warmup_calls + protocol.timed_calls +
           1;
  }

  [[nodiscard]] nearlight_task_context context(std::size_t workspace_bytes) const {
    nearlight_task_context made{};
    made.stream = bench_->stream.handle;
    made.workspace = workspace_.data();
    made.workspace_bytes = workspace_bytes;
    return made;
  }

  [[nodiscard]] Call maker_call() const { return {{}, drawn_.tensors(), context(workspace_.bytes())}; }
  [[nodiscard]] Call reference_call() const {
    return {drawn_.tensors(), expected_.tensors(), context(workspace_.bytes())};
  }

  [[nodiscard]] std::vector<DLTensor> seen_by_check() const {
    std::vector<DLTensor> seen;
    for (const Arguments* list : {&drawn_, &outputs_, &expected_})
      seen.insert(seen.end(), list->tensors().begin(), list->tensors().end());
    return seen;
  }

  void start_in_place(const Arguments& outputs) const {
    std::size_t drawn = spec_->inputs.size();
    for (std::size_t index = 0; index < spec_->outputs.size(); ++index) {
      if (!spec_->outputs[index].in_place) continue;
      const TensorView& first = drawn_.view(drawn++);
      if (first.dtype == outputs.view(index).dtype) outputs.assign(index, first, bench_->stream);
    }
  }

  // Nothing that an earlier call left behind can serve the next one.
  void prepare(std::size_t workspace_bytes) {
    inputs_.move_and_copy(drawn_, bench_->stream);
    outputs_.fill(kPoison, bench_->stream);
    start_in_place(outputs_);
    fill_bytes(workspace_.data(), bench_->device, kPoison, workspace_bytes, bench_->stream);
  }

  void call(const Program& program, std::size_t workspace_bytes) const {
    program.run({inputs_.tensors(), outputs_.tensors(), context(workspace_bytes)});
  }

  static constexpr std::uint8_t kPoison = 0xFF;  // NaN in every floating-point type

  const Case* spec_;
  const TaskCode* code_;
  const Bench* bench_;
  Arguments drawn_;
  Arguments inputs_;
  Arguments outputs_;
  Arguments expected_;
  Arguments measures_;
  Checker checker_;
  Buffer workspace_;
};

std::optional<std::string> first_failure(const Checks& checks) {
  for (const ResultCheck& check : checks) {
    if (!check.failure.empty()) return check.failure;
  }
  return std::nullopt;
}

// Folds `checks` into the result, and returns whether they all passed.
bool record(const Checks& checks, const std::string& occasion, CaseResult& result) {
  result.checks.resize(checks.size());
  for (std::size_t index = 0; index < checks.size(); ++index) {
    const ResultCheck before = result.checks[index];
    ResultCheck& worst = result.checks[index] = checks[index];
    worst.relative_l2 = std::max(worst.relative_l2, before.relative_l2);
    worst.largest_error = std::max(worst.largest_error, before.largest_error);
  }
  const auto failure = first_failure(checks);
  if (failure) {
    result.verdict = Verdict::wrong;
    result.message = occasion + ": " + *failure;
  }
  return !failure;
}

// A baseline answers to the same gate, but its faults are not the solution's.
void time_baseline(CaseRunner& runner, const Program& baseline, CaseResult& result) {
  try {
    const Timing timing = runner.time(baseline);
    if (const auto failure = first_failure(runner.check_last_call())) throw Error(*failure);
    result.baseline = timing;
  } catch (const Error& error) {
    result.message = std::string("the baseline gets no time: ") + error.what();
  }
}

void evaluate(const TaskCode& code, const Bench& bench, CaseResult& result) {
  const DeviceScope scope(bench.device);
  CaseRunner runner(result.spec, code, bench);
  result.workspace_bytes = runner.workspace_bytes(code.solution);
  for (int draw = 1; draw <= bench.protocol.checked_draws; ++draw) {
    runner.draw(draw, false);
    runner.call_once(code.solution);
    if (!record(runner.check_last_call(), "draw " + std::to_string(draw), result)) return;
    ++result.draws_passed;
  }
  if (result.spec.timed) {
    runner.draw(0, true);
    const Timing timing = runner.time(code.solution);
    if (!record(runner.check_last_call(), "the last timed call", result)) return;
    result.timing = timing;
    if (code.baseline) time_baseline(runner, *code.baseline, result);
  }
  result.verdict = Verdict::passed;
}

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

CaseResult evaluate_case(const Case& spec, const TaskCode& code, const Bench& bench) {
  CaseResult result{.spec = spec, .bound_us = bound_us(spec, bench.ceilings)};
  try {
    evaluate(code, bench, result);
  } catch (const Error& error) {
    result.verdict = Verdict::error;
    result.message = error.what();
  }
  return result;
}

}  // namespace nearlight::harness
