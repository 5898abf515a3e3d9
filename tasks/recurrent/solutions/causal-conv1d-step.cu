#include "kit/gpu/taps.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto x = call.input<Bfloat16, 2>(0);
  const auto weight = call.input<Bfloat16, 2>(1);
  const auto bias = call.input<Bfloat16, 1>(2);
  const auto slots = call.input<int, 1>(3);
  const auto y = call.output<Bfloat16, 2>(0);
  const auto windows = call.output<Bfloat16, 3>(1);
  const int kept = extent(windows, 1);
  require(kept >= 1 && kept < kMostTaps, "this solution takes 2 to 4 taps");
  for_packs<8>(call, {1, x.shape[0], x.shape[1]}, [=] __device__(auto at) {
    const int slot = slots[at.middle];
    const auto by_lag = pack_of<kMostTaps>([&](int lag) {
      return at.fetch(lag == 0 ? &x(at.middle, 0) : &windows(slot, max(kept - lag, 0), 0));
    });
    const auto base = at.fetch(bias.data);
    const auto products = map([](auto one) { return widened(one); }, by_lag) * taps_by_lag(at, weight);
    at.store(&y(at.middle, 0), silu(widened(base) + sum_of(products)));
#pragma unroll
    for (int lag = 0; lag < kMostTaps - 1; ++lag) {
      if (lag < kept) at.store(&windows(slot, kept - 1 - lag, 0), by_lag[lag]);
    }
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
