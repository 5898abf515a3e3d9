// A thread slides over a strip of tokens in four channels, and forgets its window where a sequence starts.
#include "kit/gpu/segment.cuh"
#include "kit/gpu/taps.cuh"

using namespace nearlight::kit;

namespace {

constexpr int kStrip = 16;
constexpr int kHalo = kMostTaps - 1;

void solve(Call& call) {
  const auto x = call.input<Bfloat16, 2>(0);
  const auto weight = call.input<Bfloat16, 2>(1);
  const auto bias = call.input<Bfloat16, 1>(2);
  const auto offsets = call.input<int, 1>(3);
  const auto y = call.output<Bfloat16, 2>(0);
  const int tokens = extent(x, 0);
  const int bounds = extent(offsets, 0);
  require(weight.shape[1] <= kMostTaps, "this solution takes at most 4 taps");
  for_packs<4>(call, {1, nearlight::ceil_div(tokens, kStrip), x.shape[1]}, [=] __device__(auto at) {
    const int first = (at.middle * kStrip) - kHalo;
    const auto held = pack_of<kHalo + kStrip>(
        [&](int step) { return at.fetch(&x(clamped(first + step, 0, tokens - 1), 0)); });
    const auto base = at.load(bias.data);
    const auto taps = taps_by_lag(at, weight);
    unsigned starts = 0;
    for (int bound = first_where(bounds, [&](int one) { return offsets[one] >= first; });
         bound < bounds && offsets[bound] < first + kHalo + kStrip; ++bound) {
      starts |= 1U << (offsets[bound] - first);
    }
    std::remove_const_t<decltype(taps)> window{};
#pragma unroll
    for (int step = 0; step < kHalo + kStrip; ++step) {
      if (((starts >> step) & 1U) != 0) window = {};
      window = {{widened(held[step]), window[0], window[1], window[2]}};
      if (step >= kHalo && first + step < tokens)
        at.store(&y(first + step, 0), silu(base + sum_of(window * taps)));
    }
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
