// A warp clears its stretch of a token's row, and then writes the chosen experts in it.
#include "kit/gpu/row.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto d_weights = call.input<float, 2>(0);
  const auto weights = call.input<float, 2>(1);
  const auto experts = call.input<int, 2>(2);
  const auto d_logits = call.output<Bfloat16, 2>(0);
  const int count = extent(experts, 1);
  for_rows<8>(call, d_logits.shape[0], d_logits.shape[1], 0, [=] __device__(Row<8> & row) {
    const Index first = Index{row.index} * count;
    row.each([&](auto at) { at.store(row.of(d_logits), Stored<Bfloat16, 8>{}); });
    float mean = 0;
    for (int at = row.lanes.lane; at < count; at += row.lanes.size)
      mean += weights[first + at] * d_weights[first + at];
    mean = row.lanes.total(mean);
    row.lanes.sync();
    for (int at = row.lanes.lane; at < count; at += row.lanes.size) {
      const int expert = experts[first + at];
      if (row.owns(expert)) row.of(d_logits)[expert] = weights[first + at] * (d_weights[first + at] - mean);
    }
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
