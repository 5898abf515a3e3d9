#include "kit/loops.hpp"

using namespace nearlight::kit;

static void count(Call& call) {
  const auto samples = call.input<std::uint8_t, 1>(0);
  const auto counts = call.output<Int32, 1>(0);
  // Many copies of the counters, so that few threads meet at one.
  constexpr Index kCopies = 256;
  const Index bins = counts.size();
  const auto copies = call.scratch<Int32>(kCopies * bins);
  for_each(call, copies.shape, NEARLIGHT_LAMBDA(Index at) { copies[at] = 0; });
  for_each(
      call, samples.shape,
      NEARLIGHT_LAMBDA(Index n) { add_atomically(copies[(n / 256 % kCopies * bins) + samples[n]], 1); });
  for_each(
      call, counts.shape, NEARLIGHT_LAMBDA(Index value) {
        counts[value] = 0;
        for (Index copy = 0; copy < kCopies; ++copy) counts[value] += copies[(copy * bins) + value];
      });
}

NEARLIGHT_EXPORT_LOOPS(count)
