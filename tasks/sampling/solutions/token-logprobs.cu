#include "kit/gpu/logits.cuh"

using namespace nearlight::kit;

namespace {

// `depth` sums (top - x) exp(x - top).
struct Spread {
  Exponentials sum;
  float depth = 0;
};

__device__ Spread joined(Spread a, Spread b) {
  const Spread high = a.sum.top > b.sum.top ? a : b;
  const Spread low = a.sum.top > b.sum.top ? b : a;
  const float gap = high.sum.top - low.sum.top;
  return {joined(a.sum, b.sum), high.depth + ((low.depth + (low.sum.total * gap)) * quick_exp(-gap))};
}

void solve(Call& call) {
  const auto logits = call.input<Bfloat16, 2>(0);
  const auto tokens = call.input<int, 1>(1);
  const auto logprobs = call.output<float, 1>(0);
  const auto ranks = call.output<int, 1>(1);
  const auto entropies = call.output<float, 1>(2);
  for_rows<8>(call, logits.shape[0], logits.shape[1], 2, [=] __device__(Row<8> & row) {
    const auto x = row.keep(row.of(logits), kLowest);
    const float chosen = row.of(logits)[tokens[row.index]];
    const float top = row.lanes.total(own_largest(row, x)).value;
    const Floats<3> own = row.lanes.total(row.own([&](auto at) {
      const Floats<8> values = x(at);
      const Floats<8> centred = values - top;
      const Floats<8> weights = quick_exp(centred);
      const Floats<8> better = map([&](float one) { return one > chosen ? 1.0F : 0.0F; }, values);
      return Floats<3>{{sum_of(weights), -sum_of(weights * centred), sum_of(better)}};
    }));
    const auto both =
        row.over_warps(Both<Spread, int>{{{top, own[0]}, own[1]}, static_cast<int>(own[2])}).total;
    if (!row.leads()) return;
    const Exponentials sum = both.first.sum;
    logprobs[row.index] = sum.log_share(chosen);
    ranks[row.index] = both.second + 1;
    entropies[row.index] = logf(sum.total) + (both.first.depth / sum.total);
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
