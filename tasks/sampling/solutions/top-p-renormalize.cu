#include "kit/gpu/cutoff.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto probs = call.input<float, 2>(0);
  const auto top_p = call.input<float, 1>(1);
  const auto kept = call.output<float, 2>(0);
  const auto tokens = static_cast<float>(probs.shape[1]);
  const auto of_row = [=] __device__(Row<4> & row) {
    const auto x = row.keep(row.of(probs));
    const float mass = top_p[row.index];
    // All the tokens below this range together hold less than what may be dropped.
    const Range range{(1 - mass) / (2 * tokens), largest(row, x)};
    const float least = cutoff(row, x, range, mass, [](float one) { return one; });
    const auto likely = [&](auto at) { return map([&](float one) { return one < least ? 0 : one; }, x(at)); };
    const float scale = 1 / row.reduce([&](auto at) { return sum_of(likely(at)); });
    row.each([&](auto at) { at.store(row.of(kept), likely(at) * scale); });
  };
  for_rows<4>(call, probs.shape[0], probs.shape[1], 4, of_row, kBusyRows);
}

}  // namespace

NEARLIGHT_ENTRY(solve)
