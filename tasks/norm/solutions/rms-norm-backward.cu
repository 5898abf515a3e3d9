#include "kit/gpu/column.cuh"

using namespace nearlight::kit;

namespace {

struct ScaledRow {
  int index;
  float scale;
};

void solve(Call& call) {
  const auto weight = call.input<Bfloat16, 1>(2);
  const auto rstd = call.input<float, 1>(3);
  const auto dx = call.output<Bfloat16, 2>(0);
  const float share = 1.0F / static_cast<float>(weight.size());
  sum_columns<1>(
      call, call.input<Bfloat16, 2>(0), call.input<Bfloat16, 2>(1), {{call.output<float, 1>(1).data}},
      [=] __device__(Team & team, ScaledRow row, auto at, auto dy, auto x) {
        const auto unit = x * row.scale;
        const auto dunit = dy * at.load(weight.data);
        const float along = team.total(sum_of(dunit * unit)) * share;
        at.store(&dx(row.index, 0), (dunit - (unit * along)) * row.scale);
        return terms(dy * unit);
      },
      [=] __device__(int row) { return ScaledRow{row, rstd[row]}; });
}

}  // namespace

NEARLIGHT_ENTRY_WITH_SCRATCH(solve)
