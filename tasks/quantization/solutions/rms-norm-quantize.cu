// The codes do not depend on the norm, so one total serves both the norm and the scale.
#include "kit/gpu/codes.cuh"
#include "kit/gpu/row.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto x = call.input<Bfloat16, 2>(0);
  const auto gain = call.input<Bfloat16, 1>(1);
  const float eps = float_input(call, 2);
  const auto codes = call.output<Byte, 2>(0);
  const auto scales = call.output<float, 1>(1);
  const auto residual = call.output<Bfloat16, 2>(2);
  const float share = 1.0F / static_cast<float>(gain.size());
  for_rows<8>(call, x.shape[0], x.shape[1], 4, [=] __device__(Row<8> & row) {
    const auto added = row.keep(row.of(x));
    const auto earlier = row.keep(row.of(residual));
    const auto both = row.reduce([&](auto at) {
      const Floats<8> sum = added(at) + earlier(at);
      return Both<float, Largest>{sum_of(sum * sum), {magnitude_of(sum * at.load(gain.data))}};
    });
    const float rstd = rsqrtf((both.first * share) + eps);
    const E4m3Scale scale(both.second.value * rstd);
    if (row.leads()) scales[row.index] = scale.value();
    const float factor = rstd / scale.value();
    row.each([&](auto at) {
      const Floats<8> sum = added(at) + earlier(at);
      at.store(row.of(codes), to_e4m3(sum * at.load(gain.data) * factor));
      at.store(row.of(residual), sum);
    });
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
