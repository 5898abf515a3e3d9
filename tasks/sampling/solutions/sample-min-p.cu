#include "kit/gpu/logits.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto logits = call.input<Bfloat16, 2>(0);
  const auto temperatures = call.input<float, 1>(1);
  const auto min_p = call.input<float, 1>(2);
  const auto uniforms = call.input<float, 1>(3);
  const auto tokens = call.output<int, 1>(0);
  for_rows<8>(call, logits.shape[0], logits.shape[1], 2, [=] __device__(Row<8> & row) {
    const auto x = row.keep(row.of(logits), kLowest);
    const float uniform = uniforms[row.index];
    const float rate = kLog2OfE / temperatures[row.index];
    const float least = log2f(min_p[row.index]);
    const float top = largest(row, x);
    const auto weights = [&](auto at) {
      if ((max_of(x.fetch(at)) - top) * rate < least) return Floats<8>{};
      return map([&](float log) { return log < least ? 0 : ptx::exp2(log); }, (x(at) - top) * rate);
    };
    draw(row, weights, uniform, &tokens[row.index]);
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
