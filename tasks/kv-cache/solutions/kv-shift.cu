#include "kit/gpu/map.cuh"
#include "kit/gpu/rotary.cuh"

using namespace nearlight::kit;

namespace {

// From -pi to pi. A whole turn is taken away in two parts, of which the first has few bits.
__device__ float reduced_angle(float shift, float frequency) {
  const float turns = (fmaf(shift * frequency, 0.5F / kPi, 0x1.8p23F)) - 0x1.8p23F;
  return fmaf(turns, -1.93530717958e-3F, fmaf(shift, frequency, turns * -6.28125F));
}

void solve(Call& call) {
  const auto pages = call.input<int, 1>(0);
  const auto shifts = call.input<int, 1>(1);
  const auto frequencies = call.input<float, 1>(2);
  const auto keys = call.output<Bfloat16, 5>(0);
  const int half = extent(keys, 4);
  for_packs<8>(call, {pages.size(), keys.shape[1] * keys.shape[2], half}, [=] __device__(auto at) {
    Bfloat16* const head = &keys(pages[at.outer], 0, 0, 0, 0) + (at.middle * 2 * half);
    const auto x = load_twins(at, head, half);
    const auto shift = static_cast<float>(shifts[at.outer]);
    const auto angles = map([&](float one) { return reduced_angle(shift, one); }, at.load(frequencies.data));
    store_turned(at, head, half, x,
                 {map([](float one) { return __cosf(one); }, angles),
                  map([](float one) { return __sinf(one); }, angles)});
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
