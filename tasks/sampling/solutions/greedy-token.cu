#include "kit/gpu/logits.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto logits = call.input<Bfloat16, 2>(0);
  const auto tokens = call.output<int, 1>(0);
  for_rows<8>(call, logits.shape[0], logits.shape[1], 2, [=] __device__(Row<8> & row) {
    const auto x = row.keep(row.of(logits), -INFINITY);
    const FirstLargest best = row.total(own_first_largest(row, [&](auto at) { return x.fetch(at); }));
    if (row.leads()) tokens[row.index] = best.place;
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
