#include "eval/examiner.hpp"

#include <utility>

#include "nearlight/error.hpp"

namespace nearlight::harness {
namespace {

Specs reference_specs(Specs outputs) {
  for (ArgumentSpec& spec : outputs) spec.dtype = spec.widen ? widened(spec.dtype) : spec.dtype;
  return outputs;
}

Specs measure_specs(const Gate& gate) {
  Specs specs;
  specs.reserve(gate.measures.size());
  for (const Measure& measure : gate.measures)
    specs.push_back({measure.name, DType::f64, measure.shape, row_major_strides(measure.shape)});
  return specs;
}

class LocalExaminer final : public Examiner {
 public:
  LocalExaminer(TaskCode code, const Bench& bench)
      : code_(std::move(code)), device_(bench.device), stream_(bench.stream) {
    if (code_.baseline) baseline_.emplace(*code_.baseline, device_, stream_, bench.timer);
  }

  void begin_case(const Case& spec) override {
    if (spec.gate.compares() && !code_.reference) throw InvalidArgument("the task has no reference");
    if (!spec.gate.measures.empty() && !code_.check) throw InvalidArgument("the task has no check");
    drawn_ = Arguments(drawn_specs(spec), device_);
    if (code_.reference) expected_ = Arguments(reference_specs(spec.outputs), device_);
    measures_ = Arguments(measure_specs(spec.gate), device_);
  }

  void end_case() override {
    drawn_ = {};
    expected_ = {};
    workspace_ = {};
    if (baseline_) baseline_->end_case();
  }

  const Arguments& draw(std::uint64_t seed, bool for_timing) override {
    Call call{{}, drawn_.tensors()};
    call.context.seed = seed;
    call.context.for_timing = for_timing ? 1 : 0;
    run(code_.inputs, call);
    return drawn_;
  }

  Expectation expect() override {
    if (!code_.reference) return {};
    // Not the results' poison: an element that neither side writes must not match.
    expected_.fill(0, stream_);
    start_in_place(expected_, drawn_, stream_);
    run(*code_.reference, {drawn_.tensors(), expected_.tensors()});
    return {.results = &expected_};
  }

  const Arguments& measure(const Arguments& results) override {
    std::vector<DLTensor> seen;
    for (const Arguments* list : {&std::as_const(drawn_), &results, &std::as_const(expected_)})
      seen.insert(seen.end(), list->tensors().begin(), list->tensors().end());
    measures_.fill(0xFF, stream_);
    run(*code_.check, {seen, measures_.tensors()});
    return measures_;
  }

  Runner* baseline() override { return baseline_ ? &*baseline_ : nullptr; }
  [[nodiscard]] bool baseline_is_reference() const override { return false; }

 private:
  void run(const Program& program, Call call) {
    call.context.stream = stream_.handle;
    if (const std::size_t bytes = program.workspace_bytes(call); bytes > workspace_.bytes()) {
      workspace_ = {};
      workspace_ = Buffer(device_, bytes);
    }
    call.context.workspace = workspace_.data();
    call.context.workspace_bytes = workspace_.bytes();
    synchronize(device_);  // a user's code may work on another stream
    program.run(call);
    synchronize(device_);
  }

  TaskCode code_;
  Device device_;
  StreamView stream_;
  std::optional<LocalRunner> baseline_;
  Arguments drawn_;
  Arguments expected_;
  Arguments measures_;
  Buffer workspace_;
};

}  // namespace

std::unique_ptr<Examiner> make_examiner(TaskCode code, const Bench& bench) {
  return std::make_unique<LocalExaminer>(std::move(code), bench);
}

}  // namespace nearlight::harness
