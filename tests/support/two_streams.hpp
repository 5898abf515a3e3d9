#pragma once

#include <barrier>
#include <functional>
#include <thread>

#include "nearlight/runtime.hpp"

namespace nearlight::test {

using StreamCall = std::function<void(StreamView)>;

/// Decides on which stream a call is made, and how often.
using Caller = std::function<void(const StreamCall&)>;

inline void call_once(const StreamCall& call) { call({}); }

/// Runs `work(seed, caller)` on two threads. Their callers start together, and each queues many calls on a
/// stream of its own without waiting.
template <class Work>
void on_two_streams(Device device, const Work& work) {
  std::barrier together(2);
  const auto run = [&](unsigned seed) {
    const Stream stream(device);
    work(seed, Caller([&](const StreamCall& call) {
           together.arrive_and_wait();
           for (int repeat = 0; repeat < (device.is_cuda() ? 100 : 2); ++repeat) call(stream.view());
           together.arrive_and_wait();
         }));
  };
  const std::jthread other(run, 1);
  run(2);
}

}  // namespace nearlight::test
