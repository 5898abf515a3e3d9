// A thread reads the same channels of all streams once.
#include "kit/gpu/map.cuh"

using namespace nearlight::kit;

namespace {

constexpr int kMostStreams = 4;
constexpr Index kFewChannels = 1 << 16;  // of all tokens: too few to fill the GPU

void solve(Call& call) {
  const auto streams = call.input<Bfloat16, 3>(0);
  const auto mixing = call.input<float, 3>(1);
  const auto branch = call.input<Bfloat16, 2>(2);
  const auto spread = call.input<float, 2>(3);
  const auto new_streams = call.output<Bfloat16, 3>(0);
  const int count = extent(streams, 1);
  require(count >= 1 && count <= kMostStreams, "this solution takes one to four streams");
  if (count == kMostStreams && branch.size() <= kFewChannels) {
    // Latency decides here: a thread for each stream, and as few instructions as can be.
    const int width = extent(branch, 1);
    for_packs<2>(call, {branch.shape[0], count, width},
                 [width, streams = streams.data, mixing = mixing.data, branch = branch.data,
                  spread = spread.data, new_streams = new_streams.data] __device__(auto at) {
                   const int first = at.outer * kMostStreams;
                   const int row = first + at.middle;
                   const auto shares = load<kMostStreams>(&mixing[row * kMostStreams]);
                   auto sum = at.load(&branch[at.outer * width]) * spread[row];
#pragma unroll
                   for (int from = 0; from < kMostStreams; ++from)
                     sum = sum + (at.load(&streams[(first + from) * width]) * shares[from]);
                   at.store(&new_streams[row * width], sum);
                 });
    return;
  }
  for_packs<8>(call, {1, branch.shape[0], branch.shape[1]}, [=] __device__(auto at) {
    const int token = at.middle;
    const auto added = at.fetch(&branch(token, 0));
    const auto held =
        pack_of<kMostStreams>([&](int from) { return at.fetch(&streams(token, min(from, count - 1), 0)); });
    const float* const matrix = &mixing(token, 0, 0);
    const auto sums = pack_of<kMostStreams>([&](int stream) {
      const int to = min(stream, count - 1);
      auto sum = widened(added) * spread(token, to);
#pragma unroll
      for (int from = 0; from < kMostStreams; ++from)
        sum = sum + (widened(held[from]) * (from < count ? matrix[(to * count) + from] : 0));
      return narrowed<Bfloat16>(sum);
    });
#pragma unroll
    for (int to = 0; to < kMostStreams; ++to) {
      if (to < count) at.store(&new_streams(token, to, 0), sums[to]);
    }
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
