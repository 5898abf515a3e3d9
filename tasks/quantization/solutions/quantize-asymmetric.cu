#include "kit/gpu/row.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto x = call.input<Bfloat16, 2>(0);
  const auto codes = call.output<std::int8_t, 2>(0);
  const auto scales = call.output<float, 1>(1);
  const auto zeros = call.output<int, 1>(2);
  for_rows<8>(call, x.shape[0], x.shape[1], 2, [=] __device__(Row<8> & row) {
    const auto values = row.keep(row.of(x));
    const auto reach = row.reduce([&](auto at) {
      return Pack<Largest, 2>{{{max_of(values(at) * -1.0F)}, {max_of(values.fetch(at))}}};
    });
    const float below = fmaxf(reach[0].value, 0);
    const float range = fmaxf(below + fmaxf(reach[1].value, 0), 255 * 0x1p-23F);
    const float inverse = 255 / range;
    const int zero = __float2int_rn(below * inverse) - 128;
    if (row.leads()) {
      scales[row.index] = range * (1.0F / 255);
      zeros[row.index] = zero;
    }
    // Adding 1.5 * 2^23 leaves the rounded number in the low bits.
    const auto code = [&](float one) {
      return min(__float_as_int(fmaf(one, inverse, 0x1.8p23F)) - 0x4B400000 + zero, 127);
    };
    row.each([&](auto at) { at.store(row.of(codes), map(code, values(at))); });
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
