#include "kit/gpu/column.cuh"

using namespace nearlight::kit;

namespace {

// Abramowitz and Stegun's 26.2.17 gives the normal tail from the density, within 7.5e-8.
__device__ float gelu_slope(float x) {
  const float density = 0.39894228F * ptx::exp2(x * x * (-kLog2OfE / 2));
  const float t = ptx::reciprocal(1 + (0.2316419F * fabsf(x)));
  const float tail =
      density * t *
      (0.31938153F +
       (t * (-0.356563782F + (t * (1.781477937F + (t * (-1.821255978F + (t * 1.330274429F))))))));
  return (x < 0 ? tail : 1 - tail) + (x * density);
}

void solve(Call& call) {
  const auto bias = call.input<Bfloat16, 1>(2);
  const auto dx = call.output<Bfloat16, 2>(0);
  sum_columns<1>(call, call.input<Bfloat16, 2>(0), call.input<Bfloat16, 2>(1),
                 {{call.output<float, 1>(1).data}}, [=] __device__(Team&, int row, auto at, auto dy, auto x) {
                   const auto slopes =
                       dy * map([](float one) { return gelu_slope(one); }, x + at.load(bias.data));
                   at.store(&dx(row, 0), slopes);
                   return terms(slopes);
                 });
}

}  // namespace

NEARLIGHT_ENTRY_WITH_SCRATCH(solve)
