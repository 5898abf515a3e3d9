#include "judge/eval/examiner.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstring>
#include <iostream>
#include <utility>

#include "base/text.hpp"
#include "judge/eval/failure.hpp"

namespace nearlight::harness {
namespace {

Specs reference_specs(Specs outputs) {
  for (ArgumentSpec& spec : outputs) spec.dtype = spec.widen ? widened(spec.dtype) : spec.dtype;
  return outputs;
}

// Where a role runs in this process, its crash ends the run, and would look like Nearlight's own.
std::atomic<const char*> running_role = nullptr;

void name_crashed_role(int signal) {
  if (const char* role = running_role) {
    for (const char* text : {"nearlight: the task's own code crashed, in its ", role, "\n"})
      std::ignore = write(STDERR_FILENO, text, std::strlen(text));
    _exit(2);
  }
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

class RoleScope {
 public:
  explicit RoleScope(const char* role) : before_(running_role.exchange(role)) {
    [[maybe_unused]] static const bool handled = [] {
      for (const int signal : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) {
        // A sanitizer's handler says more.
        struct sigaction present{};
        if (sigaction(signal, nullptr, &present) == 0 && present.sa_handler == SIG_DFL)
          std::signal(signal, name_crashed_role);
      }
      return true;
    }();
  }
  ~RoleScope() { running_role = before_; }
  RoleScope(const RoleScope&) = delete;
  RoleScope& operator=(const RoleScope&) = delete;

 private:
  const char* before_;
};

class NativeExaminer final : public Examiner {
 public:
  NativeExaminer(TaskCode code, const Bench& bench, RoleProcesses processes)
      : code_(std::move(code)),
        processes_(std::move(processes)),
        device_(bench.device),
        stream_(bench.stream),
        checker_(device_, stream_) {
    if (code_.baseline && processes_.baseline == nullptr)
      baseline_.emplace(*code_.baseline, device_, stream_, bench.timer);
  }

  void begin_case(const Case& spec) override {
    if (spec.gate.compares() && !code_.reference) throw InvalidArgument("the task has no reference");
    if (!spec.gate.measures.empty() && !code_.check) throw InvalidArgument("the task has no check");
    for (const auto& process : processes_.all) process->begin_case();
    draws_ = {};
    drawn_ = Arguments(drawn_specs(spec), device_);
    if (code_.reference) expected_ = Arguments(reference_specs(spec.outputs), device_);
    if (code_.reference && code_.may_update_inputs) lent_ = Arguments(spec.inputs, device_);
    measures_ = Arguments(measure_specs(spec.gate), device_);
  }

  void end_case() override {
    drawn_ = {};
    lent_ = {};
    expected_ = {};
    workspace_ = {};
    if (baseline_) baseline_->end_case();
    baseline_runs_.reset();
    for (const auto& process : processes_.all) std::cerr << printable_lines(process->end_case());
  }

  const Arguments& draw(const DrawOrder& order) override {
    Call call{{}, drawn_.tensors()};
    call.context.seed = order.seed;
    call.context.for_timing = order.for_timing ? 1 : 0;
    call.context.regime = order.regime.c_str();
    run("input maker", code_.inputs, call);
    draws_.see(drawn_);
    return drawn_;
  }

  Expectation expect() override {
    if (!code_.reference) return {};
    // Not the results' poison: an element that neither side writes must not match.
    expected_.fill(0, stream_);
    start_in_place(expected_, drawn_, stream_);
    std::vector<DLTensor> given(drawn_.tensors().begin(), drawn_.tensors().end());
    if (lent_.bytes() > 0) lent_.copy(drawn_, stream_);
    std::ranges::copy(lent_.tensors(), given.begin());
    run("reference", *code_.reference, {given, expected_.tensors()});
    return {
        .results = &expected_, .changed_inputs = changed_tensors(checker_, lent_, drawn_), .inputs = &lent_};
  }

  const Arguments& measure(const Arguments& results) override {
    std::vector<DLTensor> seen;
    for (const Arguments* list : {&std::as_const(drawn_), &results, &std::as_const(expected_)})
      seen.insert(seen.end(), list->tensors().begin(), list->tensors().end());
    measures_.fill(0xFF, stream_);
    run("check", *code_.check, {seen, measures_.tensors()});
    return measures_;
  }

  Runner* baseline() override {
    if (!baseline_) return processes_.baseline;
    baseline_runs_.emplace("baseline");
    return &*baseline_;
  }

  [[nodiscard]] bool baseline_is_reference() const override { return false; }
  [[nodiscard]] bool repeated_itself() const override { return draws_.seem_alike(); }

 private:
  void run(const char* role, const Program& program, const Call& call) {
    const RoleScope scope(role);
    try {
      run_role(program, call, device_, stream_, workspace_);
    } catch (const Crash& crash) {
      throw RoleCrash(role, crash);
    }
  }

  TaskCode code_;
  RoleProcesses processes_;
  Device device_;
  StreamView stream_;
  Checker checker_;
  std::optional<LocalRunner> baseline_;
  std::optional<RoleScope> baseline_runs_;
  DrawWatch draws_;
  Arguments drawn_;
  Arguments lent_;  // the inputs again, for a reference that may update them
  Arguments expected_;
  Arguments measures_;
  Buffer workspace_;
};

}  // namespace

void require_room(const Case& spec, Device device) {
  const double bytes =
      2 * static_cast<double>(Arguments::block_bytes(spec.inputs) + Arguments::block_bytes(spec.outputs));
  const auto room = static_cast<double>(properties_of(device).memory_bytes);
  if (bytes > room) {
    throw OutOfMemory(fmt::format("two copies of the case's tensors take {:.1f} GB, and {} has {:.1f} GB",
                                  bytes / 1e9, to_string(device), room / 1e9));
  }
}

Specs measure_specs(const Gate& gate) {
  Specs specs;
  specs.reserve(gate.measures.size());
  for (const Measure& measure : gate.measures)
    specs.push_back({measure.name, DType::f64, measure.shape, row_major_strides(measure.shape)});
  return specs;
}

void DrawWatch::see(const Arguments& drawn) {
  if (differed_) return;
  constexpr std::size_t kPiece = 4096;
  std::string sample;
  for (std::size_t index = 0; index < drawn.specs().size(); ++index) {
    const TensorView& tensor = drawn.view(index);
    const std::size_t bytes = bytes_of(drawn.specs()[index]);
    std::string piece(std::min(bytes, kPiece), '\0');
    if (piece.empty()) continue;
    for (const std::size_t start : {std::size_t{0}, (bytes - piece.size()) / 2, bytes - piece.size()}) {
      copy_bytes(piece.data(), Device::cpu(), static_cast<const char*>(tensor.data) + start, tensor.device,
                 piece.size(), {});
      synchronize(tensor.device);
      sample += piece;
    }
  }
  differed_ = alike_++ > 0 && sample != sample_;
  sample_ = std::move(sample);
}

std::unique_ptr<Examiner> make_examiner(TaskCode code, const Bench& bench, RoleProcesses processes) {
  return std::make_unique<NativeExaminer>(std::move(code), bench, std::move(processes));
}

}  // namespace nearlight::harness
