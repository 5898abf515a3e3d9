#include "kit/gpu/cutoff.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto logits = call.input<Bfloat16, 2>(0);
  const auto top_k = call.input<int, 1>(1);
  const auto masked = call.output<Bfloat16, 2>(0);
  const auto of_row = [=] __device__(Row<8> & row) {
    const auto x = row.keep(row.of(logits), kLowest);
    const int k = top_k[row.index];
    const float least =
        cutoff(row, x, range_of_kth(row, x, k), static_cast<float>(k), [](float) { return 1.0F; });
    row.each([&](auto at) {
      at.store(row.of(masked), map([&](float one) { return one < least ? -INFINITY : one; }, x(at)));
    });
  };
  for_rows<8>(call, logits.shape[0], logits.shape[1], 2, of_row, kBusyRows);
}

}  // namespace

NEARLIGHT_ENTRY(solve)
