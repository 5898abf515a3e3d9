#pragma once

#include <map>
#include <memory>
#include <optional>

#include "judge/child/spares.hpp"
#include "judge/eval/evaluator.hpp"
#include "judge/solution/solution.hpp"

namespace nearlight::harness {

inline constexpr double kDefaultCaseSeconds = 600;

/// A device with its stream, timer and ceilings, which serve all tasks of a run.
class Workbench {
 public:
  explicit Workbench(Device device, const Protocol& protocol = kScanEffort, std::uint64_t seed = 0);

  /// For the sessions that are made from now on.
  void begin_run(const Protocol& protocol, std::uint64_t seed) {
    bench_.protocol = protocol;
    bench_.seed = seed;
  }

  /// From now on it times only in its turn.
  void share_by(const Turns& turns) { bench_.turns = &turns; }
  [[nodiscard]] bool is_shared() const { return bench_.turns != nullptr; }

  /// From now on, a Python solution finds a process that has started CUDA.
  void keep_spares();
  [[nodiscard]] Spares* spares() const { return bench_.spares; }

  /// Without any ceilings that it has not measured yet.
  const Bench& ready();

  /// Measures the ceilings that this task needs, unless that has been done.
  const Bench& ready_for(const Task& task);

 private:
  std::optional<Stream> stream_;
  std::unique_ptr<Timer> timer_;
  std::optional<DisturbanceWatch> watch_;
  std::optional<Spares> spares_;
  Bench bench_;
  std::map<FlopsDtype, double> product_rates_;
};

struct SessionOptions {
  BuildTarget target{};
  double timeout_seconds = kDefaultCaseSeconds;
  bool trusted = false;              ///< native code runs in this process
  bool in_set = false;               ///< but not one whose crash would cost other tasks their results
  std::optional<bool> with_peers{};  ///< without a value, as the task has it
  bool rehearses = false;            ///< it will not evaluate

  [[nodiscard]] bool times_peers_of(const Task& task) const {
    return with_peers.value_or(!task.peers_on_request);
  }
};

/// One solution on one task: both built, and the child processes that they need.
class Session {
 public:
  /// Throws InvalidArgument, or BuildFailure for the task's own code. A solution that does not build fails
  /// its cases.
  Session(const Task& task, const Solution& solution, const SessionOptions& options, Workbench& workbench);

  /// It has no cases yet.
  [[nodiscard]] const Evaluation& heading() const { return heading_; }
  [[nodiscard]] const std::optional<BuildFailure>& build_failure() const { return build_failure_; }
  [[nodiscard]] const ChildPlan& plan() const { return plan_; }
  [[nodiscard]] Examiner& examiner() { return *examiner_; }
  [[nodiscard]] const std::vector<Peer>& peers() const { return peers_; }
  /// Null if the solution did not build.
  [[nodiscard]] Runner* runner() { return runner_.get(); }

  /// What the two sides have used so far.
  [[nodiscard]] const Footprint& solution_files() const { return *solution_files_; }
  [[nodiscard]] const Footprint& task_files() const { return *task_files_; }

  /// The solution's sources, with the headers and modules that it has used. Throws Error.
  [[nodiscard]] std::vector<SourceFile> sources() const;

  /// Throws DeviceError if code in this process has broken its CUDA context.
  CaseResult evaluate(const Case& spec);

  /// Fills the caches of the compilers that run in Python. Returns what went wrong.
  std::vector<std::string> rehearse(const Case& spec);

 private:
  void name_timer_of(RemoteRunner& child);

  bool trusted_;
  std::shared_ptr<Footprint> solution_files_;
  std::shared_ptr<Footprint> task_files_;
  Bench bench_;
  Evaluation heading_;
  ChildPlan plan_;
  std::optional<BuildFailure> build_failure_;
  std::optional<CaseResult> failed_start_;
  std::unique_ptr<Examiner> examiner_;
  std::vector<Peer> peers_;
  std::unique_ptr<Runner> runner_;
};

}  // namespace nearlight::harness
