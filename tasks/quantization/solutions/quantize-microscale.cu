// Two lanes share a block of 32.
#include "kit/gpu/codes.cuh"
#include "kit/gpu/map.cuh"
#include "kit/gpu/team.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto x = call.input<Bfloat16, 3>(0);
  const auto codes = call.output<Byte, 3>(0);
  const auto scales = call.output<Byte, 2>(1);
  for_items(call, 2 * scales.size(), [=] __device__(int half) {
    const Floats<16> values = load<16>(x.data + (Index{half} * 16));
    const unsigned exponent =
        __float_as_uint(fmaxf(Lanes(2).largest(magnitude_of(values)), 0x1p-100F)) >> 23U;
    if (half % 2 == 0) scales[half / 2] = static_cast<Byte>(exponent - 2);
    store(codes.data + (Index{half} * 8), to_e2m1(values * __uint_as_float((256 - exponent) << 23U)));
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
