#include "judge/child/remote.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <bit>
#include <csignal>
#include <cstdlib>

#include "judge/eval/failure.hpp"
#include "nearlight/dlpack.hpp"

namespace nearlight::harness {
namespace {

// For a child on a GPU, what lies on the host is a scalar. On the CPU a scalar travels as any tensor does.
ArgumentSpec spec_of(const TensorView& view, Device device) {
  ArgumentSpec spec{.dtype = view.dtype, .shape = view.shape, .strides = view.strides};
  if (device.is_cuda() && !view.device.is_cuda()) {
    const std::int64_t bits = *static_cast<const std::int64_t*>(view.data);
    spec.scalar = view.dtype == DType::f64 ? std::bit_cast<double>(bits) : static_cast<double>(bits);
  }
  return spec;
}

std::string hexadecimal(const std::string& bytes) {
  std::string text;
  for (const char byte : bytes) text += fmt::format("{:02x}", static_cast<unsigned char>(byte));
  return text;
}

}  // namespace

Launch ChildPlan::launch(Device device) const {
  Json full = setup;
  if (device.is_cuda()) put(full, "gpu", device.index);
  if (!goes_to.empty()) put(full, "stays", true);
  Launch made{.arguments = command, .environment = environment};
  made.environment.push_back("NEARLIGHT_CHILD=" + canonical(full));
  return made;
}

RemoteRunner::RemoteRunner(ChildPlan plan, Device device, double timeout_seconds)
    : plan_(std::move(plan)),
      device_(device),
      timeout_seconds_(timeout_seconds),
      seconds_left_(timeout_seconds),
      shares_gpu_memory_(device.is_cuda() && std::getenv("NEARLIGHT_NO_CUDA_IPC") == nullptr) {
  start();
}

RemoteRunner::~RemoteRunner() {
  if (plan_.goes_to.empty() || !child_.process) return;
  constexpr double kSecondsToLeave = 30;
  try {
    seconds_left_ = kSecondsToLeave;
    ask(request_to("leave"));
    read_journal();
    child_.process->take_output();
    keep_idle(plan_.goes_to + to_string(device_), std::move(child_));
  } catch (const std::exception&) {
    return;  // so it is ended
  }
}

void RemoteRunner::start() {
  Launch launch = plan_.launch(device_);
  launch.is_forked = plan_.is_forked;
  if (plan_.footprint) launch.environment.push_back("NEARLIGHT_JOURNAL=" + std::to_string(kChildJournal));
  inbox_ = {};
  greeting_ = {};
  shared_ = {};
  if (take_over_idle(launch)) return;

  child_ = {};
  std::array<int, 2> ends{-1, -1};
  socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data());
  child_.socket = FileDescriptor(ends[0], "making a socket");
  const FileDescriptor theirs(ends[1], "making a socket");
  launch.descriptors = {theirs.get()};
  for (FileDescriptor& file : child_.files) {
    file = FileDescriptor(memfd_create("nearlight", MFD_CLOEXEC | MFD_ALLOW_SEALING), "making shared memory");
    fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK);  // reading past its end would kill the judge
    launch.descriptors.push_back(file.get());
  }
  child_.journal = FileDescriptor(memfd_create("nearlight", MFD_CLOEXEC), "making shared memory");
  launch.descriptors.push_back(child_.journal.get());
  child_.process = std::make_unique<Process>(launch);
}

// nearlight_child/reuse.py is the other end.
bool RemoteRunner::take_over_idle(const Launch& launch) {
  std::optional<Child> idle =
      plan_.comes_from.empty() ? std::nullopt : take_idle(plan_.comes_from + to_string(device_));
  if (!idle) return false;
  std::error_code ignored;
  JsonArray fields{hexadecimal(std::filesystem::current_path(ignored))};
  for (const std::string& setting : launch.environment) fields.emplace_back(hexadecimal(setting));
  child_ = std::move(*idle);
  return send_message(child_.socket.get(), fields);
}

void RemoteRunner::stop() {
  if (child_.process) log_ += child_.process->take_output();
  child_.process.reset();
  read_journal();
}

// nearlight_child/journal.py writes it. Unlike a reply, it is there after a crash or a timeout too.
void RemoteRunner::read_journal() {
  if (!plan_.footprint) return;
  std::string block(std::size_t{1} << 16U, '\0');
  for (ssize_t count = 0; (count = pread(child_.journal.get(), block.data(), block.size(),
                                         static_cast<off_t>(child_.journal_read))) > 0;) {
    const std::string_view text(block.data(), static_cast<std::size_t>(count));
    std::size_t start = 0;
    for (std::size_t end = 0; (end = text.find('\0', start)) != std::string_view::npos; start = end + 1) {
      if (end <= start + 1) {
        plan_.footprint->lose_track();
      } else if (const std::string_view path = text.substr(start + 1, end - start - 1); text[start] == 'w') {
        plan_.footprint->add_product(path);
      } else {
        plan_.footprint->add(path, text[start] == 's');
      }
    }
    if (start == 0) return;
    child_.journal_read += start;
  }
}

Json RemoteRunner::receive() {
  const Deadline deadline = seconds_from_now(seconds_left_);
  for (bool connected = true;;) {
    try {
      if (auto message = inbox_.next()) {
        seconds_left_ = std::chrono::duration<double>(deadline - Deadline::clock::now()).count();
        return std::move(*message);
      }
    } catch (const InvalidArgument&) {
      throw Failure(Verdict::foul, "it wrote to the harness's own channel");
    }
    switch (child_.process->wait(connected ? child_.socket.get() : -1, deadline)) {
      case Process::Event::readable:
        connected = inbox_.receive(child_.socket.get());
        break;
      case Process::Event::timed_out:
        throw Failure(Verdict::timeout,
                      fmt::format("it did not finish within {:g} s (see --timeout)", timeout_seconds_));
      case Process::Event::flooded:
        throw Error(fmt::format("it printed over {} MiB", Process::kMostOutput >> 20U));
      case Process::Event::ended:
        throw Crash("its process " + child_.process->ending() +
                    (child_.process->signal() == SIGSEGV ? plan_.hint_on_crash : ""));
    }
  }
}

const Json& RemoteRunner::greeting() {
  if (!child_.process) start();
  try {
    if (greeting_.is_null()) {
      greeting_ = receive();
      read_journal();
    }
    throw_if_error(greeting_);
    return greeting_;
  } catch (const Error&) {
    stop();
    throw;
  }
}

Json RemoteRunner::ask(const Json& request) {
  greeting();
  try {
    send_message(child_.socket.get(), request);  // if it has gone, `receive` finds out why
    Json reply = receive();
    throw_if_error(reply);
    return reply;
  } catch (const Declined&) {
    if (plan_.goes_to.empty()) stop();  // a shared process takes seconds to replace
    throw;
  } catch (const Error&) {
    // A CUDA error sticks, and what wrote past one result may have written anywhere.
    if (text_at(request, "do") != "share" || !shares_gpu_memory_) stop();
    throw;
  }
}

void RemoteRunner::share(Block block, std::size_t bytes) {
  const std::string handle = shared_.at(block).handle();
  ask(object_of({{"do", "share"}, {"block", int{block}}, {"bytes", bytes}, {"handle", handle}}));
}

void RemoteRunner::give_back(Block block) {
  share(block, 0);  // CUDA wants the child to let go first
  shared_.at(block) = {};
}

void RemoteRunner::make_room(Block block, std::size_t bytes) {
  greeting();
  SharedMemory& memory = shared_.at(block);
  if (bytes <= memory.bytes()) return;
  give_back(block);
  if (shares_gpu_memory_) {
    try {
      memory = SharedMemory::on_gpu(device_, bytes);
      share(block, memory.bytes());
      return;
    } catch (const OutOfMemory&) {
      throw;
    } catch (const Error&) {
      shares_gpu_memory_ = false;  // as under WSL
    }
  }
  memory = SharedMemory::in_file(device_, child_.files.at(block).get(), bytes);
  share(block, memory.bytes());
}

void RemoteRunner::begin_case() {
  seconds_left_ = timeout_seconds_;
  if (!child_.process) start();
}

std::string RemoteRunner::end_case() {
  try {
    if (child_.process && !greeting_.is_null()) {
      ask(request_to("end"));
      for (int block = 0; !plan_.keeps_memory && block < kBlocks; ++block)
        give_back(static_cast<Block>(block));
    }
  } catch (const Error& error) {
    log_ += std::string("after the case, ") + error.what() + "\n";
  }
  if (child_.process) log_ += child_.process->take_output();
  if (!child_.process && !plan_.keeps_memory) shared_ = {};
  read_journal();
  return std::exchange(log_, {});
}

Arguments RemoteRunner::room_for_inputs(const Specs& drawn) {
  make_room(kDrawnBlock, Arguments::block_bytes(drawn));
  return Arguments::in(shared_[kDrawnBlock].data(), drawn, device_);
}

const Arguments* RemoteRunner::hold(const Arguments& drawn) {
  if (drawn.block() == shared_[kDrawnBlock].data() && drawn.bytes() <= shared_[kDrawnBlock].bytes())
    return &drawn;
  held_ = room_for_inputs(drawn.specs());
  held_.copy(drawn, {});
  return &held_;
}

Sample RemoteRunner::send_call(const Arguments& drawn, const Specs& outputs, Json request) {
  hold(drawn);
  make_room(kResultsBlock, Arguments::block_bytes(outputs));
  synchronize(device_);
  put(request, "drawn", to_wire(drawn.specs()));
  put(request, "outputs", to_wire(outputs));
  last_call_ = ask(request);
  workspace_bytes_ = static_cast<std::size_t>(number_at(last_call_, "workspace").value_or(0));
  return {.us = number_at(last_call_, "us").value_or(0)};
}

Sample RemoteRunner::call(const Arguments& drawn, const Specs& outputs, bool timed) {
  has_left_results_ = false;
  return send_call(drawn, outputs, object_of({{"do", "call"}, {"timed", timed}}));
}

Sample RemoteRunner::repeat(const Arguments& drawn, const Specs& outputs) {
  has_left_results_ = true;
  return send_call(drawn, outputs, object_of({{"do", "call"}, {"timed", true}, {"leaves_results", true}}));
}

// Sending a timeline takes longer than most calls, so the child keeps all but the median's.
Timing RemoteRunner::timing_of(std::vector<Sample> samples) {
  const Json request = object_of({{"do", "timeline"}, {"calls", samples.size()}});
  Timing timing = median_of(std::move(samples));
  timing.timeline = timeline_from(ask(request));
  return timing;
}

Arguments RemoteRunner::fetch(const Json& reply, Block block) {
  const Specs specs = specs_from(items_at(reply, "tensors"));
  const std::size_t bytes = Arguments::block_bytes(specs);
  if (!is_set(reply, "delivered") || bytes > shared_.at(block).bytes()) {
    make_room(block, bytes);
    ask(object_of({{"do", "deliver"}, {"block", int{block}}}));
  }
  return Arguments::in(shared_.at(block).data(), specs, device_);
}

const Arguments& RemoteRunner::results() {
  if (std::exchange(has_left_results_, false)) last_call_ = ask(request_to("results"));
  results_ = fetch(last_call_, kResultsBlock);
  return results_;
}

const Arguments& RemoteRunner::inputs() {
  inputs_ = fetch(ask(request_to("inputs")), kInputsBlock);
  return inputs_;
}

void RemoteRunner::run(const Call& call) {
  const auto lend = [&](std::span<const DLTensor> tensors, Block block) {
    Specs specs;
    for (const DLTensor& tensor : tensors) specs.push_back(spec_of(to_view(tensor), device_));
    make_room(block, Arguments::block_bytes(specs));
    Arguments there = Arguments::in(shared_.at(block).data(), specs, device_);
    for (std::size_t index = 0; index < specs.size(); ++index) {
      const TensorView own = to_view(tensors[index]);
      there.assign(index, own, {});
      synchronize(own.device);
    }
    return there;
  };
  const auto take_back = [&](std::span<const DLTensor> tensors, const Arguments& there) {
    for (std::size_t index = 0; index < tensors.size(); ++index) {
      const TensorView own = to_view(tensors[index]);
      copy_bytes(own.data, own.device, there.view(index).data, device_, bytes_of(there.specs()[index]));
      synchronize(own.device);
    }
  };
  const Arguments inputs = lend(call.inputs, kDrawnBlock);
  const Arguments outputs = lend(call.outputs, kResultsBlock);
  ask(object_of({{"do", "run"},
                 {"inputs", to_wire(inputs.specs())},
                 {"outputs", to_wire(outputs.specs())},
                 {"seed", std::to_string(call.context.seed)},
                 {"for_timing", call.context.for_timing != 0},
                 {"regime", nearlight_task_regime(&call.context)}}));
  take_back(call.inputs, inputs);
  take_back(call.outputs, outputs);
}

std::vector<std::string> RemoteRunner::inspect() {
  const Json reply = ask(request_to("inspect"));
  std::vector<std::string> names;
  for (const Json& name : items_at(reply, "changed")) {
    if (const auto* text = as_text(name)) names.push_back(*text);
  }
  return names;
}

}  // namespace nearlight::harness
