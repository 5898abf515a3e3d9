#include "kit/gpu/column.cuh"

using namespace nearlight::kit;

namespace {

struct Statistics {
  int index;
  float mean;
  float scale;
};

void solve(Call& call) {
  const auto weight = call.input<Bfloat16, 1>(2);
  const auto mean = call.input<float, 1>(3);
  const auto rstd = call.input<float, 1>(4);
  const auto dx = call.output<Bfloat16, 2>(0);
  const float share = 1.0F / static_cast<float>(weight.size());
  sum_columns<2>(
      call, call.input<Bfloat16, 2>(0), call.input<Bfloat16, 2>(1),
      {{call.output<float, 1>(1).data, call.output<float, 1>(2).data}},
      [=] __device__(Team & team, Statistics row, auto at, auto dy, auto x) {
        const auto unit = (x - row.mean) * row.scale;
        const auto dunit = dy * at.load(weight.data);
        const auto means = team.total(Floats<2>{{sum_of(dunit), sum_of(dunit * unit)}}) * share;
        at.store(&dx(row.index, 0), (dunit - means[0] - (unit * means[1])) * row.scale);
        return terms(dy * unit, dy);
      },
      [=] __device__(int row) { return Statistics{row, mean[row], rstd[row]}; });
}

}  // namespace

NEARLIGHT_ENTRY_WITH_SCRATCH(solve)
