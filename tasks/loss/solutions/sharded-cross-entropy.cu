#include "kit/gpu/logits.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto logits = call.input<Bfloat16, 2>(0);
  const auto labels = call.input<int, 1>(1);
  const int first = int_input(call, 2);
  const auto maximum = call.output<float, 1>(0);
  const auto total = call.output<float, 1>(1);
  const auto picked = call.output<float, 1>(2);
  for_rows<8>(call, logits.shape[0], logits.shape[1], 2, [=] __device__(Row<8> & row) {
    const auto x = row.keep(row.of(logits), kLowest);
    const int column = labels[row.index] - first;
    const float own = column >= 0 && column < logits.shape[1] ? float{row.of(logits)[column]} : 0;
    const Exponentials sum = exponentials(row, x);
    if (!row.leads()) return;
    maximum[row.index] = sum.top;
    total[row.index] = sum.total;
    picked[row.index] = own;
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
