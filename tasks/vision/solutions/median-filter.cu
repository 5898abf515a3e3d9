// Forgetful selection: of 14 values neither the least nor the greatest is the median of 25, so both make room
// for one more. Two pixels share each word.
#include "kit/gpu/stencil.cuh"

using namespace nearlight::kit;

namespace {

__device__ void order(unsigned& low, unsigned& high) {
  const unsigned less = __vminu2(low, high);
  high = __vmaxu2(low, high);
  low = less;
}

__device__ unsigned medians_of(Pack<unsigned, 25> values) {
#pragma unroll
  for (int round = 0; round < 12; ++round) {
    // The two least places take the extremes, and drop out.
    const int first = 2 * round;
    const int end = 14 + round;
#pragma unroll
    for (int at = 0; at < 24; at += 2) {
      if (at < first || at + 1 >= end) continue;
      order(values[at], values[at + 1]);
      if (at == first) continue;
      order(values[first], values[at]);
      order(values[at + 1], values[first + 1]);
    }
    if (round % 2 == 1) {
      order(values[first], values[end - 1]);
      order(values[end - 1], values[first + 1]);
    }
  }
  return values[24];
}

void solve(Call& call) {
  const auto medians = call.output<Byte, 3>(0);
  for_tiles<Border::repeated>(call, call.input<Byte, 3>(0), 2, [=] __device__(Tile<int> tile, int thread) {
    const int x = thread % kTileColumns;
    if (tile.left + x >= medians.shape[2]) return;
#pragma unroll 1
    for (int y = thread / kTileColumns * 2; y < kTileRows; y += kBlockThreads / kTileColumns * 2) {
      const unsigned both = medians_of(pack_of<25>([&](int at) {
        const int* const above = &tile(y + (at / 5) - 2, x + (at % 5) - 2);
        return static_cast<unsigned>(above[0] + (above[tile.pitch] << 16));
      }));
      for (int half = 0; half < 2; ++half) {
        if (tile.top + y + half < medians.shape[1])
          medians(tile.plane, tile.top + y + half, tile.left + x) = static_cast<Byte>(both >> (16 * half));
      }
    }
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
