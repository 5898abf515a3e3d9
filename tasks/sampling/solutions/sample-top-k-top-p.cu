#include "kit/gpu/cutoff.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto logits = call.input<Bfloat16, 2>(0);
  const auto temperatures = call.input<float, 1>(1);
  const auto top_k = call.input<int, 1>(2);
  const auto top_p = call.input<float, 1>(4);
  const auto uniforms = call.input<float, 1>(5);
  const auto tokens = call.output<int, 1>(0);
  const auto of_row = [=] __device__(Row<8> & row) {
    const auto x = row.keep(row.of(logits), kLowest);
    const int k = top_k[row.index];
    const float mass = top_p[row.index];
    const float uniform = uniforms[row.index];
    const float rate = kLog2OfE / temperatures[row.index];
    Range range = range_of_kth(row, x, k);
    const auto weight = [&](float logit) { return ptx::exp2((logit - range.high) * rate); };
    const auto weights = [&](auto at) {
      if (max_of(x.fetch(at)) < range.low) return Floats<8>{};
      return map([&](float logit) { return logit < range.low ? 0 : weight(logit); }, x(at));
    };
    range.low = cutoff(row, x, range, static_cast<float>(k), [](float) { return 1.0F; });
    range.low =
        cutoff(row, x, range, mass * row.reduce([&](auto at) { return sum_of(weights(at)); }), weight);
    draw(row, weights, uniform, &tokens[row.index]);
  };
  for_rows<8>(call, logits.shape[0], logits.shape[1], 2, of_row, kBusyRows);
}

}  // namespace

NEARLIGHT_ENTRY(solve)
