#include "kit/gpu/logits.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto logits = call.input<Bfloat16, 2>(0);
  const auto temperatures = call.input<float, 1>(1);
  const auto uniforms = call.input<float, 1>(2);
  const auto tokens = call.output<int, 1>(0);
  for_rows<8>(call, logits.shape[0], logits.shape[1], 2, [=] __device__(Row<8> & row) {
    const auto x = row.keep(row.of(logits), kLowest);
    const float uniform = uniforms[row.index];
    const float rate = kLog2OfE / temperatures[row.index];
    const float top = largest(row, x);
    draw(row, [&](auto at) { return quick_exp2((x(at) - top) * rate); }, uniform, &tokens[row.index]);
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
