#include "judge/child/child.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <fstream>
#include <span>

#include "judge/child/callee.hpp"
#include "judge/child/shared_memory.hpp"
#include "judge/eval/failure.hpp"

#if NEARLIGHT_HAS_CUDA
#include <cuda_profiler_api.h>
#endif

namespace nearlight::harness {
namespace {

// Bytes from all over tensors on the host, taken in far less time than a copy of them would need.
std::string glance_at(const Parcel& parcel) {
  constexpr std::size_t kPlaces = 64;
  std::string seen;
  for (std::size_t index = 0; index < parcel.specs.size(); ++index) {
    const std::size_t bytes = bytes_of(parcel.specs[index]);
    for (std::size_t place = kPlaces; bytes > 0 && place > 0; --place)
      seen += static_cast<const volatile char*>(parcel.addresses[index])[(bytes - 1) * place / kPlaces];
  }
  return seen;
}

// Answers the judge's requests, with the runner and the timer that `bench` uses.
class Server {
 public:
  explicit Server(const Callee& callee)
      : callee_(&callee),
        device_(callee.device()),
        timer_(make_timer(device_, callee.stream())),
        runner_(callee.program(), device_, callee.stream(), timer_.get(), callee.binder()) {}

  [[nodiscard]] Json greeting() const {
    return object_of({{"timer", timer_->name()}, {"caveat", timer_->caveat()}});
  }

  Json answer(const Json& request) {
    const std::string& action = text_at(request, "do");
    if (action == "call") return call(request);
    if (action == "results") return take_results(!callee_->is_reference());
    if (action == "timeline") return timeline(request);
    if (action == "share") return share(request);
    if (action == "inspect") return inspect();
    if (action == "run") return run(request);
    if (action == "draw") return offer(callee_->ask_for_tensors(request), kDrawnBlock);
    if (action == "inputs") return offer(Parcel::of(runner_.inputs()), kInputsBlock);
    if (action == "deliver") return object_of({{"delivered", deliver(block_in(request))}});
    if (action == "end") {
      runner_.end_case();
      workspace_ = {};
      samples_.clear();
    }
    return callee_->ask(request);
  }

 private:
  static Block block_in(const Json& request) {
    return static_cast<Block>(number_at(request, "block").value_or(0));
  }

  Json offer(Parcel parcel, Block block) {
    parcel_ = std::move(parcel);
    return object_of({{"tensors", to_wire(parcel_.specs)}, {"delivered", deliver(block)}});
  }

  // One of a task's own roles, on the shared tensors as they are.
  Json run(const Json& request) {
    const auto shared = [&](Block block, const char* key) {
      return Arguments::in(shared_.at(block).data(), specs_from(items_at(request, key)), device_);
    };
    const Arguments inputs = shared(kDrawnBlock, "inputs");
    const Arguments outputs = shared(kResultsBlock, "outputs");
    Call call{inputs.tensors(), outputs.tensors()};
    call.context.seed = std::stoull(text_at(request, "seed"));
    call.context.for_timing = is_set(request, "for_timing") ? 1 : 0;
    call.context.regime = text_at(request, "regime").c_str();
    run_role(callee_->program(), call, device_, callee_->stream(), workspace_);
    return {};
  }

  // Python that returns its results gets the outputs that are updated in place among its inputs.
  Json inspect() {
    JsonArray changed;
    for (const std::string& name : runner_.inspect()) {
      const auto is_it = [&](const ArgumentSpec& output) { return output.in_place && output.name == name; };
      if (std::ranges::none_of(outputs_, is_it)) changed.emplace_back(name);
    }
    return object_of({{"changed", changed}});
  }

  Json share(const Json& request) {
    const Block block = block_in(request);
    const auto bytes = static_cast<std::size_t>(number_at(request, "bytes").value_or(0));
    const std::string handle = text_or(request, "handle");
    shared_.at(block) = {};
    if (bytes == 0) return {};
    shared_.at(block) = handle.empty() ? SharedMemory::in_file(device_, kChildSocket + 1 + block, bytes)
                                       : SharedMemory::from_handle(device_, handle, bytes);
    return {};
  }

  // Copies the parcel into shared memory, if that has room.
  bool deliver(Block block) {
    if (Arguments::block_bytes(parcel_.specs) > shared_.at(block).bytes()) return false;
    const Arguments there = Arguments::in(shared_.at(block).data(), parcel_.specs, device_);
    for (std::size_t index = 0; index < parcel_.specs.size(); ++index)
      there.assign(index, {.data = parcel_.addresses[index], .device = device_}, callee_->stream());
    synchronize(device_);
    return true;
  }

  Json call(const Json& request) {
    const bool timed = is_set(request, "timed");
    outputs_ = specs_from(items_at(request, "outputs"));
    drawn_ = Arguments::in(shared_[kDrawnBlock].data(),
                           callee_->as_declared(specs_from(items_at(request, "drawn"))), device_);
    callee_->ask(object_of({{"do", "expect"}, {"timed", timed}, {"outputs", value_at(request, "outputs")}}));
    Sample sample = runner_.call(drawn_, callee_->returns() ? Specs{} : outputs_, timed);
    // A solution's results are taken at once: what is done to them later was not timed.
    Json reply = JsonObject{};
    if (!is_set(request, "leaves_results")) reply = take_results(timed && !callee_->is_reference());
    put(reply, "us", sample.us);
    put(reply, "workspace", runner_.workspace_bytes());
    sample.activities.resize(std::min(sample.activities.size(), kMostActivities));
    if (timed) samples_.push_back(std::move(sample));
    return reply;
  }

  Json take_results(bool refuses_late_work) {
    const Json collect = object_of({{"do", "collect"}});
    parcel_ = callee_->returns() ? callee_->ask_for_tensors(collect) : Parcel::of(runner_.results());
    const std::string seen = device_.is_cuda() ? "" : glance_at(parcel_);
    const bool delivered = deliver(kResultsBlock);
    if (!device_.is_cuda() && glance_at(parcel_) != seen)
      throw Failure(Verdict::foul, "its results changed after it returned, so a thread was still at work");
    if (refuses_late_work) refuse_late_work(collect);
    if (!callee_->returns()) callee_->ask(collect);
    return object_of({{"tensors", to_wire(parcel_.specs)}, {"delivered", delivered}});
  }

  // That of the median of the last timed calls.
  [[nodiscard]] Json timeline(const Json& request) const {
    const auto calls = static_cast<std::size_t>(number_at(request, "calls").value_or(0));
    const auto last = std::span(samples_).last(std::min(calls, samples_.size()));
    return to_wire(median_of(std::vector<Sample>(last.begin(), last.end())).timeline);
  }

  void refuse_late_work(const Json& collect) {
    const LateWork late = timer_->late_work();
    // Gathering the results a second time shows how much of that was the harness's own.
    LateWork own;
    if (parcel_.copied && device_.is_cuda()) {
      callee_->ask(collect);
      own = timer_->late_work();
    }
    std::vector<std::string> foreign;
    std::ranges::set_symmetric_difference(late.kernels, own.kernels, std::back_inserter(foreign));
    const std::string cause = " on the GPU after it returned, so a thread was still at work";
    if (!foreign.empty()) throw Failure(Verdict::foul, "it ran " + foreign.front() + cause);
    if (late.copied_bytes > own.copied_bytes + Arguments::block_bytes(parcel_.specs))
      throw Failure(Verdict::foul, "it copied memory" + cause);
  }

  const Callee* callee_;
  Device device_;
  std::unique_ptr<Timer> timer_;
  LocalRunner runner_;
  std::array<SharedMemory, kBlocks> shared_;
  Arguments drawn_;
  Specs outputs_;
  Parcel parcel_;
  std::vector<Sample> samples_;  // of the case's timed calls
  Buffer workspace_;
};

void reply(const Json& message) {
  std::fflush(nullptr);  // what the solution printed belongs to this case
  if (!send_message(kChildSocket, message)) _exit(0);
}

void serve(const Json& setup, PythonHandler* python) {
  for (int descriptor = kChildSocket; descriptor <= kChildJournal; ++descriptor)
    fcntl(descriptor, F_SETFD, FD_CLOEXEC);
  std::setvbuf(stdout, nullptr, _IOLBF, 0);  // or a crash would swallow it
  const Callee callee(setup, python);
  Server server(callee);
  reply(server.greeting());
  for (Inbox inbox; inbox.receive(kChildSocket);) {
    while (const auto request = inbox.next()) {
      if (text_or(*request, "do") == "leave") return;  // Python replies, once it has tidied up
      try {
        reply(server.answer(*request));
      } catch (const std::exception& error) {
        reply(to_wire(error));
      }
    }
  }
}

void set_profiling([[maybe_unused]] Device device, [[maybe_unused]] bool on) {
#if NEARLIGHT_HAS_CUDA
  if (device.is_cuda()) on ? cudaProfilerStart() : cudaProfilerStop();
#endif
}

// For a profiler, which sees only the second of two calls on inputs from a file.
void replay(const Json& setup, PythonHandler* python) {
  const Callee callee(setup, python);
  const Device device = callee.device();
  const Specs specs = callee.as_declared(specs_from(items_at(setup, "replay.drawn")));
  const Arguments drawn(specs, device);
  {
    const Arguments on_host(specs, Device::cpu());
    std::ifstream file(text_at(setup, "replay.file"), std::ios::binary);
    if (!file.read(on_host.block(), static_cast<std::streamsize>(on_host.bytes())))
      throw Error("cannot read the inputs");
    drawn.copy(on_host, callee.stream());
    synchronize(device);
  }
  bool profiled = false;
  const auto run = [&](const DLTensor* inputs, std::size_t input_count, const DLTensor* outputs,
                       std::size_t output_count, const nearlight_task_context* context) {
    if (profiled) set_profiling(device, true);
    callee.program().run({{inputs, input_count}, {outputs, output_count}, *context});
    synchronize(device);
    if (profiled) set_profiling(device, false);
    return 0;
  };
  LocalRunner runner(callee.program().with_run(run), device, callee.stream(), nullptr, callee.binder());
  callee.ask(object_of({{"do", "expect"}, {"timed", true}, {"outputs", value_at(setup, "replay.outputs")}}));
  const Specs outputs = callee.returns() ? Specs{} : specs_from(items_at(setup, "replay.outputs"));
  runner.call(drawn, outputs, false);
  profiled = true;
  runner.call(drawn, outputs, false);
}

// Starts one kernel, for `doctor` to see whether a profiler can read its counters.
void probe(Device device) {
  const Buffer memory(device, 4096);
  fill_bytes(memory.data(), device, 0, memory.bytes());
  set_profiling(device, true);
  std::ignore = Checker(device, {}).first_difference(memory.data(), memory.data(), memory.bytes());
  set_profiling(device, false);
}

}  // namespace
}  // namespace nearlight::harness

int nearlight_child_main(const char* setup_text, PythonHandler* python) {
  namespace harness = nearlight::harness;
  bool serving = false;
  try {
    const nearlight::Json setup = nearlight::parse_json(setup_text);
    serving = nearlight::find_at(setup, "replay") == nullptr && nearlight::find_at(setup, "probe") == nullptr;
    const nearlight::DeviceScope scope(harness::device_from(setup));
    if (serving) {
      harness::serve(setup, python);
    } else if (nearlight::find_at(setup, "replay") != nullptr) {
      harness::replay(setup, python);
    } else {
      harness::probe(harness::device_from(setup));
    }
    return 0;
  } catch (const std::exception& error) {
    if (serving) {
      harness::reply(harness::to_wire(error));
    } else {
      std::fprintf(stderr, "%s\n", error.what());
    }
    return 1;
  }
}
