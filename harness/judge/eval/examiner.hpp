// A task's side of an evaluation: it makes the inputs and knows the answers.
#pragma once

#include <memory>
#include <string>

#include "judge/eval/runner.hpp"
#include "judge/timing/ceilings.hpp"
#include "judge/timing/protocol.hpp"
#include "judge/timing/turns.hpp"
#include "judge/timing/watch.hpp"

namespace nearlight::harness {

class Spares;

/// Where and how cases are evaluated.
struct Bench {
  Device device{};
  StreamView stream{};
  Timer* timer = nullptr;
  Protocol protocol{};
  Ceilings ceilings{};
  std::uint64_t seed = 0;  ///< with a case's number, it fixes all of that case's draws
  DisturbanceWatch* watch = nullptr;
  const Turns* turns = nullptr;  ///< where other jobs share the device
  Spares* spares = nullptr;
  bool solution_is_a_baseline = false;  ///< the very code of one, which is not run a second time
};

struct DrawOrder {
  std::uint64_t seed = 0;
  bool for_timing = false;
  std::string regime{};  ///< one of the case's, or none for an ordinary draw
};

struct Expectation {
  const Arguments* results = nullptr;         ///< null if the task has no reference
  std::vector<std::string> changed_inputs{};  ///< by the reference; a solution must change them alike
  const Arguments* inputs = nullptr;          ///< as the reference left them, if it changed any
  std::int64_t counted_flops = 0;             ///< the reference's, where the task states none
  bool drew_random_numbers = false;           ///< as far as that can be seen
};

/// Notices an input maker that ignores its seed, from a sample of each tensor.
class DrawWatch {
 public:
  /// The draw is finished. This waits for the device until two have differed.
  void see(const Arguments& drawn);
  [[nodiscard]] bool seem_alike() const { return alike_ > 1 && !differed_; }

 private:
  std::string sample_;
  int alike_ = 0;
  bool differed_ = false;
};

/// Its functions throw Failure or Error. What they return lasts until the next draw.
class Examiner {
 public:
  Examiner() = default;
  virtual ~Examiner() = default;
  Examiner(const Examiner&) = delete;
  Examiner& operator=(const Examiner&) = delete;

  /// `spec` must last until `end_case`, which does not throw.
  virtual void begin_case(const Case& spec) = 0;
  virtual void end_case() = 0;

  /// New inputs, followed by the first values of the outputs that are updated in place.
  virtual const Arguments& draw(const DrawOrder& order) = 0;

  /// Runs the reference on the last draw, as that now is.
  virtual Expectation expect() = 0;

  /// Runs the task's own check, after `expect`, and returns a float64 tensor for each of the gate's measures.
  virtual const Arguments& measure(const Arguments& results) = 0;

  /// The last check's own words for a failure, if it has any.
  virtual std::string objection() { return {}; }

  /// After a draw. Waits until a baseline in a process of its own has started, which would disturb the
  /// solution's times. Its faults are told when its own turn comes.
  virtual void await_baseline(bool /*with_first_call*/) {}

  /// Null if there is none. Its results may overwrite what `expect` returned, if it is the reference itself.
  virtual Runner* baseline() = 0;
  [[nodiscard]] virtual bool baseline_is_reference() const = 0;

  /// Whether all of the last case's draws looked alike.
  [[nodiscard]] virtual bool repeated_itself() const { return false; }
};

/// Another way to do the task, such as a library's call. The fastest that passes the gate is the baseline.
struct Peer {
  std::string name{};
  std::function<std::unique_ptr<Runner>()> start{};  ///< throws Error
  std::unique_ptr<Runner> runner{};                  ///< from the first timed case on
};

/// Linux grants more memory than it has, so a case that cannot fit is refused before any is touched.
void require_room(const Case& spec, Device device);

/// What a task's own check gives: a float64 tensor for each of the gate's measures.
Specs measure_specs(const Gate& gate);

/// The processes behind a task's roles, where those run outside this one.
struct RoleProcesses {
  std::vector<std::shared_ptr<Runner>> all{};
  Runner* baseline = nullptr;  ///< one of them
};

/// For native code. `code.solution` is not used.
std::unique_ptr<Examiner> make_examiner(TaskCode code, const Bench& bench, RoleProcesses processes = {});

}  // namespace nearlight::harness
