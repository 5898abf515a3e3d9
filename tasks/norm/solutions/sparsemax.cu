// Newton's method finds the threshold from below, and is exact once no more values drop out.
#include "kit/gpu/logits.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto x = call.input<float, 2>(0);
  const auto y = call.output<float, 2>(0);
  for_rows<4>(call, x.shape[0], x.shape[1], 4, [=] __device__(Row<4> & row) {
    const auto values = row.keep(row.of(x), kLowest);
    const float top = largest(row, values);
    float threshold = -1;
    const auto excess = [&](auto at) { return relu((values(at) - top) - threshold); };
    for (float earlier = INFINITY;;) {
      const Floats<2> above = row.reduce([&](auto at) {
        if (max_of(values.fetch(at)) - top <= threshold) return Floats<2>{};
        const Floats<4> over = excess(at);
        return Floats<2>{{sum_of(over), sum_of(map([](float one) { return one > 0 ? 1.0F : 0.0F; }, over))}};
      });
      threshold += (above[0] - 1) * ptx::reciprocal(above[1]);
      if (above[1] >= earlier || above[1] <= 1) break;
      earlier = above[1];
    }
    row.each([&](auto at) { at.store(row.of(y), excess(at)); });
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
