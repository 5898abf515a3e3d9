// A warp holds whole rows. Of an element's place, three bits are within a pack, five are the lane, and the
// rest are the turn. Only the lane's bits need shuffles.
#include "kit/gpu/map.cuh"

using namespace nearlight::kit;

namespace {

constexpr int kThreads = 64;
constexpr int kTurnSize = kLanes * 8;

template <int Turns>
__global__ void __launch_bounds__(kThreads) transform(const Bfloat16* x, Bfloat16* y, Index total, int size) {
  constexpr int kHeld = Turns * 8;
  const int lane = static_cast<int>(threadIdx.x) % kLanes;
  const Index first = (((Index{blockIdx.x} * kThreads) + threadIdx.x - lane) * kHeld) + (lane * 8);
  const auto stored =
      pack_of<Turns>([&](int turn) { return fetch<8>(x + min(first + (turn * kTurnSize), total - 8)); });
  auto values = pack_of<kHeld>([&](int at) { return stored[at / 8][at % 8]; });
#pragma unroll
  for (int span = 1; span < kHeld; span *= 2) {
    if (span >= 8 && span * kLanes >= size) break;
    values = pack_of<kHeld>([&](int at) {
      return (at & span) == 0 ? values[at] + values[at ^ span] : values[at ^ span] - values[at];
    });
  }
#pragma unroll 1
  for (int span = 1; span < kLanes && span * 8 < size; span *= 2) {
    const float sign = (lane & span) == 0 ? 1 : -1;
    values = map([&](float own) { return (sign * own) + __shfl_xor_sync(kAllLanes, own, span); }, values);
  }
  const float scale = rsqrtf(static_cast<float>(size));
#pragma unroll
  for (int turn = 0; turn < Turns; ++turn) {
    if (const Index at = first + (turn * kTurnSize); at < total)
      store(y + at, pack_of<8>([&](int next) { return values[(turn * 8) + next] * scale; }));
  }
}

void solve(Call& call) {
  const auto x = call.input<Bfloat16, 2>(0);
  const int size = extent(x, 1);
  require(size >= 8 && size <= 16 * kTurnSize, "this solution takes rows of 8 to 4096 elements");
  const bool is_short = size <= 2 * kTurnSize;
  const Index blocks = nearlight::ceil_div(x.size(), kThreads * 8 * (is_short ? 2 : 16));
  launch_grid(call, {blocks, kThreads}, is_short ? transform<2> : transform<16>, x.data,
              call.output<Bfloat16, 2>(0).data, x.size(), size);
}

}  // namespace

NEARLIGHT_ENTRY(solve)
