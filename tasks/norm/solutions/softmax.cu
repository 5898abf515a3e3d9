#include "kit/gpu/logits.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto x = call.input<float, 2>(0);
  const auto y = call.output<float, 2>(0);
  for_rows<4>(call, x.shape[0], x.shape[1], 4, [=] __device__(Row<4> & row) {
    const auto logits = row.keep(row.of(x), kLowest);
    const Exponentials sum = exponentials(row, logits);
    row.each([&](auto at) { at.store(row.of(y), sum.shares(logits(at))); });
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
