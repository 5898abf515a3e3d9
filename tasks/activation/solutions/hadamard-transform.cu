// A block holds whole rows. Of an element's place, three bits are within a pack, five are the lane, two the
// turn and two the warp. The lane's bits need shuffles, and the warp's trade places with the turn's in shared
// memory.
#include "kit/gpu/map.cuh"

using namespace nearlight::kit;

namespace {

constexpr int kTurns = 4;  // and warps
constexpr int kTurnSize = kLanes * 8;
constexpr int kWarpSize = kTurns * kTurnSize;
constexpr int kHeld = kTurns * 8;

// Over the bits of a thread's own values, from the span `first` on, and below `end`.
__device__ Floats<kHeld> butterflies(Floats<kHeld> values, int first, int end) {
#pragma unroll
  for (int span = 1; span < kHeld; span *= 2) {
    if (span < first || span >= end) continue;
    values = pack_of<kHeld>([&](int at) {
      return (at & span) == 0 ? values[at] + values[at ^ span] : values[at ^ span] - values[at];
    });
  }
  return values;
}

void solve(Call& call) {
  const auto x = call.input<Bfloat16, 2>(0);
  const auto y = call.output<Bfloat16, 2>(0);
  const int size = extent(x, 1);
  const Index total = x.size();
  require(size >= 8 && size <= kTurns * kWarpSize, "this solution takes rows of 8 to 4096 elements");
  const Index blocks = nearlight::ceil_div(total, kTurns * kWarpSize);
  for_blocks<kTurns * kLanes>(call, blocks, [=] __device__(int block, int thread) {
    __shared__ Stored<float, 4> traded[kTurns][kHeld / 4][kLanes];
    const int lane = thread % kLanes;
    const int warp = thread / kLanes;
    const Index first = (Index{block} * kTurns * kWarpSize) + (lane * 8);
    const auto stored = pack_of<kTurns>([&](int turn) {
      return fetch<8>(&x[min(first + (warp * kWarpSize) + (turn * kTurnSize), total - 8)]);
    });
    Floats<kHeld> values =
        butterflies(pack_of<kHeld>([&](int at) { return stored[at / 8][at % 8]; }), 1, max(size / kLanes, 8));
#pragma unroll 1
    for (int span = 1; span < kLanes && span * 8 < size; span *= 2) {
      const float sign = (lane & span) == 0 ? 1 : -1;
      values = map([&](float own) { return (sign * own) + __shfl_xor_sync(kAllLanes, own, span); }, values);
    }
    const bool trades = size > kWarpSize;
    if (trades) {
#pragma unroll
      for (int four = 0; four < kHeld / 4; ++four)
        traded[warp][four][lane] =
            narrowed<float>(pack_of<4>([&](int at) { return values[(4 * four) + at]; }));
      __syncthreads();
      values =
          pack_of<kHeld>([&](int at) { return traded[at / 8][(2 * warp) + (at / 4 % 2)][lane][at % 4]; });
      values = butterflies(values, 8, 8 * size / kWarpSize);
    }
    const float scale = rsqrtf(static_cast<float>(size));
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const Index at = first + ((trades ? (turn * kTurns) + warp : (warp * kTurns) + turn) * kTurnSize);
      if (at < total) store(&y[at], pack_of<8>([&](int next) { return values[(turn * 8) + next] * scale; }));
    }
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
