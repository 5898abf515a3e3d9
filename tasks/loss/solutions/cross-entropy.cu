#include "kit/gpu/logits.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto logits = call.input<Bfloat16, 2>(0);
  const auto labels = call.input<int, 1>(1);
  const float smoothing = float_input(call, 2);
  const auto loss = call.output<float, 1>(0);
  const auto gradient = call.output<Bfloat16, 2>(1);
  const float share = 1.0F / static_cast<float>(logits.shape[1]);
  for_rows<8>(call, logits.shape[0], logits.shape[1], 2, [=] __device__(Row<8> & row) {
    const int label = labels[row.index];
    if (label < 0) {
      if (row.leads()) loss[row.index] = 0;
      row.each([&](auto at) { at.store(row.of(gradient), Stored<Bfloat16, 8>{}); });
      return;
    }
    const auto x = row.keep(row.of(logits), kLowest);
    const float picked = row.of(logits)[label];
    const float top = row.lanes.total(own_largest(row, x)).value;
    const Floats<2> own = row.lanes.total(row.own([&](auto at) {
      const Floats<8> values = x(at);
      return Floats<2>{{sum_of(quick_exp(values - top)), sum_of(at.masked(values))}};
    }));
    const auto both = row.over_warps(Both<Exponentials, float>{{top, own[0]}, own[1]}).total;
    const Exponentials sum = both.first;
    if (row.leads()) loss[row.index] = (smoothing * (picked - (both.second * share))) - sum.log_share(picked);
    row.each([&](auto at) {
      at.store(row.of(gradient), at.added_at(sum.shares(x(at)) - (smoothing * share), label, smoothing - 1));
    });
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
