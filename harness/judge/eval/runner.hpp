// Calling a solution or a baseline under the protocol. A child process uses the same LocalRunner as `bench`.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "judge/timing/protocol.hpp"
#include "task/arguments.hpp"
#include "task/program.hpp"

namespace nearlight::harness {

/// Its functions throw Failure or Error.
class Runner {
 public:
  Runner() = default;
  virtual ~Runner() = default;
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;

  virtual void begin_case() {}

  /// Gives the case's memory back, and returns what was printed meanwhile. It does not throw.
  virtual std::string end_case() = 0;

  /// For many calls on one draw: the same tensors where `call` takes them quickest, until the case ends.
  virtual const Arguments* hold(const Arguments& drawn) { return &drawn; }

  /// Calls once, on a copy of `drawn` at a new address, with poisoned `outputs`, and waits. `drawn` must stay
  /// as it is until `inspect` has run.
  virtual Sample call(const Arguments& drawn, const Specs& outputs, bool timed) = 0;

  /// A timed call of the task's own code, whose results need not be taken until they are asked for.
  virtual Sample repeat(const Arguments& drawn, const Specs& outputs) { return call(drawn, outputs, true); }

  /// Of the last timed calls, which gave these samples.
  virtual Timing timing_of(std::vector<Sample> samples) { return median_of(std::move(samples)); }

  /// Of the last call. Python may give other shapes and dtypes than were asked for.
  virtual const Arguments& results() = 0;

  /// The names of the inputs that the last call changed. Throws Failure if it wrote outside its memory.
  virtual std::vector<std::string> inspect() = 0;

  /// As the last call left them. Ask for its results first.
  virtual const Arguments& inputs() = 0;

  [[nodiscard]] virtual std::size_t workspace_bytes() const = 0;
};

class LocalRunner final : public Runner {
 public:
  /// Sees a call's inputs and outputs before the timer starts.
  using Binder = std::function<void(const Arguments&, const Arguments&)>;

  /// `timer` may be null if no call is timed.
  LocalRunner(Program program, Device device, StreamView stream, Timer* timer, Binder bind = {});

  std::string end_case() override;
  Sample call(const Arguments& drawn, const Specs& outputs, bool timed) override;
  const Arguments& results() override { return outputs_; }
  std::vector<std::string> inspect() override;
  const Arguments& inputs() override { return inputs_; }
  [[nodiscard]] std::size_t workspace_bytes() const override { return workspace_bytes_; }

 private:
  void allocate(const Specs& drawn, const Specs& outputs);
  void prepare();
  [[nodiscard]] Call arguments() const;

  Program program_;
  Device device_;
  StreamView stream_;
  Timer* timer_;
  Binder bind_;
  Checker checker_;
  const Arguments* drawn_ = nullptr;
  Arguments inputs_;
  Arguments outputs_;
  Arguments workspace_;
  std::size_t workspace_bytes_ = 0;
  std::uint8_t poison_ = 0;
  std::size_t calls_ = 0;
  // What the case's timed calls have shown so far.
  bool was_timed_ = false;
  bool left_stream_ = false;
  bool overtook_flush_ = false;
};

/// The names of the tensors of `now` that differ from those of `before`, whose specs begin with the same.
std::vector<std::string> changed_tensors(const Checker& checker, const Arguments& now,
                                         const Arguments& before);

/// Runs a role that is not timed, and waits for the device. `workspace` grows as the role needs.
void run_role(const Program& program, Call call, Device device, StreamView stream, Buffer& workspace);

/// Writes into each output that is updated in place its first values, which follow the inputs in `drawn`.
void start_in_place(const Arguments& outputs, const Arguments& drawn, StreamView stream);

}  // namespace nearlight::harness
