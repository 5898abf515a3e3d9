#include "judge/child/python_examiner.hpp"

#include <fmt/format.h>

#include "judge/eval/failure.hpp"

namespace nearlight::harness {
namespace {

class PythonExaminer final : public Examiner {
 public:
  PythonExaminer(const PythonRoles& roles, Device device, double timeout_seconds)
      : device_(device),
        timeout_seconds_(timeout_seconds),
        baseline_plan_(roles.baseline),
        runs_baseline_(roles.runs_baseline),
        child_(roles.reference, device, timeout_seconds) {
    if (roles.check) check_.emplace(*roles.check, device, timeout_seconds);
  }

  void begin_case(const Case& spec) override {
    if (check_) check_->begin_case();
    if (spec.timed) baseline();  // it starts during the checks
    spec_ = &spec;
    Json axes = JsonObject{};
    for (const Axis& axis : spec.axes) put(axes, axis.name, axis.extent);
    child_.begin_case();
    child_.ask(object_of({{"do", "begin"},
                          {"axes", axes},
                          {"drawn", to_wire(drawn_specs(spec))},
                          {"has_regimes", !spec.regimes.empty()},
                          {"workload", spec.workload}}));
    first_call_.reset();
    draws_ = {};
  }

  void end_case() override {
    child_.end_case();
    if (baseline_) baseline_->end_case();
    if (check_) check_->end_case();
  }

  const Arguments& draw(const DrawOrder& order) override {
    const Json request =
        object_of({{"do", "draw"}, {"seed", std::to_string(order.seed)}, {"regime", order.regime}});
    drawn_ = child_.fetch(child_.ask(request), kDrawnBlock);
    draws_.see(drawn_);
    return drawn_;
  }

  Expectation expect() override {
    child_.call(drawn_, spec_->outputs, false);
    if (!first_call_) first_call_ = child_.ask(request_to("review"));
    Expectation made{.results = &child_.results(),
                     .changed_inputs = child_.inspect(),
                     .counted_flops = static_cast<std::int64_t>(number_at(*first_call_, "flops").value_or(0)),
                     .drew_random_numbers = is_set(*first_call_, "drew")};
    expected_ = made.results;
    if (!made.changed_inputs.empty()) made.inputs = &child_.inputs();
    for (std::size_t index = 0; !spec_->gate.sol && index < spec_->outputs.size(); ++index)
      require_fit("the reference", made.results->specs().at(index), spec_->outputs[index]);
    return made;
  }

  const Arguments& measure(const Arguments& results) override {
    if (!check_) throw InvalidArgument("the task has no check");
    const Specs wanted = measure_specs(spec_->gate);
    try {
      call_check(results);
    } catch (const OutOfMemory&) {
      throw;
    } catch (const Error& error) {
      // A wrong index, say, is the solution's fault. If the check is at fault, this throws too.
      if (verdict_of(error) == Verdict::timeout) throw;
      call_check(*expected_);
      throw RefusedResults(error);
    }
    const Arguments& values = check_->results();
    for (std::size_t index = 0; index < wanted.size(); ++index)
      require_fit("the check", values.specs().at(index), wanted[index]);
    return values;
  }

  std::string objection() override { return text_or(check_->ask(request_to("review")), "objection"); }

  void await_baseline(bool with_first_call) override {
    if (!baseline_ || (std::exchange(awaited_baseline_, true) && !with_first_call)) return;
    try {
      baseline_->begin_case();
      baseline_->greeting();
      if (with_first_call) baseline_->call(drawn_, spec_->outputs, false);
    } catch (const Error&) {
      baseline_->end_case();  // timing it will meet the fault again, and name it
      return;
    }
    if (with_first_call) baseline_->end_case();
  }

  Runner* baseline() override {
    if (!runs_baseline_) return nullptr;
    if (!baseline_plan_) return &child_;
    return baseline_ ? &*baseline_ : &baseline_.emplace(*baseline_plan_, device_, timeout_seconds_);
  }

  [[nodiscard]] bool baseline_is_reference() const override { return !baseline_plan_; }
  [[nodiscard]] bool repeated_itself() const override { return draws_.seem_alike(); }

 private:
  void call_check(const Arguments& results) {
    Specs specs;
    std::vector<TensorView> views;
    for (const Arguments* list : {&std::as_const(drawn_), &results, expected_}) {
      for (std::size_t index = 0; index < list->specs().size(); ++index) {
        specs.push_back(list->specs()[index]);
        specs.back().in_place = false;
        views.push_back(list->view(index));
      }
    }
    const Arguments seen = check_->room_for_inputs(specs);
    for (std::size_t index = 0; index < views.size(); ++index) {
      if (!specs[index].scalar) seen.assign(index, views[index], {});
    }
    check_->call(seen, measure_specs(spec_->gate), false);
  }

  static void require_fit(const char* role, const ArgumentSpec& given, const ArgumentSpec& wanted) {
    if (given.shape == wanted.shape && given.narrow_dtype == wanted.narrow_dtype &&
        (given.dtype == wanted.dtype || given.dtype == widened(wanted.dtype)))
      return;
    throw InvalidArgument(fmt::format("{} gives {} as {} {}, but task.toml says {} {}", role, wanted.name,
                                      dtype_name(given), to_string(given.shape), dtype_name(wanted),
                                      to_string(wanted.shape)));
  }

  Device device_;
  double timeout_seconds_;
  std::optional<ChildPlan> baseline_plan_;
  bool runs_baseline_;
  RemoteRunner child_;
  std::optional<RemoteRunner> baseline_;
  std::optional<RemoteRunner> check_;
  bool awaited_baseline_ = false;
  const Case* spec_ = nullptr;
  DrawWatch draws_;
  Arguments drawn_;
  const Arguments* expected_ = nullptr;
  std::optional<Json> first_call_;  // what the case's first call of the reference did
};

}  // namespace

std::unique_ptr<Examiner> make_python_examiner(const PythonRoles& roles, Device device,
                                               double timeout_seconds) {
  return std::make_unique<PythonExaminer>(roles, device, timeout_seconds);
}

}  // namespace nearlight::harness
