#include "kit/gpu/row.cuh"

using namespace nearlight::kit;

namespace {

__device__ float tanh_gelu(float x) { return x * sigmoid(1.5957691216F * x * (1 + (0.044715F * x * x))); }

void solve(Call& call) {
  const auto x = call.input<Bfloat16, 3>(0);
  const float deviations = float_input(call, 1);
  const auto y = call.output<Bfloat16, 2>(0);
  const float share = 1.0F / static_cast<float>(y.shape[1]);
  for_rows<8>(call, y.shape[0], y.shape[1], 4, [=] __device__(Row<8> & row) {
    const auto gate = row.keep(&x(row.index, 0, 0));
    const auto up = row.keep(&x(row.index, 1, 0));
    const float mean = share * row.reduce([&](auto at) { return sum_of(gate(at)); });
    const float variance = share * row.reduce([&](auto at) {
      const Floats<8> centred = at.masked(gate(at) - mean);
      return sum_of(centred * centred);
    });
    const float cutoff = mean + (deviations * sqrtf(variance));
    row.each([&](auto at) {
      at.store(row.of(y), map([](float one) { return tanh_gelu(one); }, relu(gate(at) - cutoff)) * up(at));
    });
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
