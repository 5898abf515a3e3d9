// The judge's end of a child process.
#pragma once

#include <array>
#include <memory>

#include "judge/child/idle_children.hpp"
#include "judge/child/shared_memory.hpp"
#include "judge/child/wire.hpp"
#include "judge/eval/examiner.hpp"
#include "judge/solution/footprint.hpp"

namespace nearlight::harness {

/// How to start a child: its command, and the `setup` that it finds in the variable NEARLIGHT_CHILD, which
/// a profiler in between hands on untouched.
struct ChildPlan {
  std::vector<std::string> command{};
  Json setup = JsonObject{};
  std::vector<std::string> environment{};
  std::string hint_on_crash{};
  std::shared_ptr<Footprint> footprint{};  ///< if set, it learns which files Python uses
  bool is_forked = false;                  ///< as in `Launch`, unless a profiler starts it
  bool keeps_memory = true;                ///< what it shares with the judge, from case to case
  std::string comes_from{};  ///< the kind of idle Python child that may serve; a new one always may
  std::string goes_to{};     ///< the kind that it is afterwards; without one it is ended

  [[nodiscard]] Launch launch(Device device) const;
};

/// Runs its code in a child, which starts at once, and again after a case that went wrong in it.
class RemoteRunner final : public Runner {
 public:
  /// A case may keep the judge waiting for `timeout_seconds` in all.
  RemoteRunner(ChildPlan plan, Device device, double timeout_seconds);
  ~RemoteRunner() override;
  RemoteRunner(const RemoteRunner&) = delete;
  RemoteRunner& operator=(const RemoteRunner&) = delete;

  void begin_case() override;
  std::string end_case() override;
  const Arguments* hold(const Arguments& drawn) override;
  Sample call(const Arguments& drawn, const Specs& outputs, bool timed) override;
  Sample repeat(const Arguments& drawn, const Specs& outputs) override;
  Timing timing_of(std::vector<Sample> samples) override;
  const Arguments& results() override;
  std::vector<std::string> inspect() override;
  const Arguments& inputs() override;
  [[nodiscard]] std::size_t workspace_bytes() const override { return workspace_bytes_; }

  /// Memory in which a call's inputs need not be copied.
  Arguments room_for_inputs(const Specs& drawn);

  /// Runs the child's program once, outside the protocol, and copies all that it wrote back to the call's
  /// tensors. These may lie on any device.
  void run(const Call& call);

  /// Waits until the child has loaded its code, and returns its `timer` and that timer's `caveat`.
  const Json& greeting();

  /// Throws the Failure that the child reports, or one for its crash or its silence.
  Json ask(const Json& request);

  /// The tensors that `reply` lists, in shared memory.
  Arguments fetch(const Json& reply, Block block);

 private:
  void start();
  bool take_over_idle(const Launch& launch);
  void stop();
  void read_journal();
  Json receive();
  void share(Block block, std::size_t bytes);
  Sample send_call(const Arguments& drawn, const Specs& outputs, Json request);
  void give_back(Block block);
  void make_room(Block block, std::size_t bytes);

  ChildPlan plan_;
  Device device_;
  double timeout_seconds_;
  double seconds_left_;
  bool shares_gpu_memory_;
  std::array<SharedMemory, kBlocks> shared_;
  Inbox inbox_;
  Child child_;  // after the memory, which must outlive it
  Json greeting_;
  std::string log_;
  Json last_call_;
  bool has_left_results_ = false;  // in the child, and `last_call_` does not list them
  Arguments held_;
  Arguments results_;
  Arguments inputs_;
  std::size_t workspace_bytes_ = 0;
};

}  // namespace nearlight::harness
