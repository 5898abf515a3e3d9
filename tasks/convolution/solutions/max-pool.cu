// A tap beyond the border repeats the nearest pixel, which never comes before an equal one of a lower
// position.
#include "kit/gpu/map.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto x = call.input<Bfloat16, 4>(0);
  const auto y = call.output<Bfloat16, 4>(0);
  const auto positions = call.output<int, 4>(1);
  const int height = extent(x, 1);
  const int width = extent(x, 2);
  const int channels = extent(x, 3);
  const Divisor down(y.shape[1]);
  for_packs<8>(call, {y.shape[0] * y.shape[1], y.shape[2], channels}, [=] __device__(auto at) {
    const Bfloat16* const image = &x(down.quotient(at.outer), 0, 0, 0);
    const auto pixels = pack_of<9>([&](int tap) {
      return (clamped((2 * down.remainder(at.outer)) + (tap / 3) - 1, 0, height - 1) * width) +
             clamped((2 * at.middle) + (tap % 3) - 1, 0, width - 1);
    });
    const auto taps = map([&](int pixel) { return at.fetch(image + (Index{pixel} * channels)); }, pixels);
    auto best = widened(taps[0]);
    auto where = map([&](float) { return pixels[0]; }, best);
#pragma unroll
    for (int tap = 1; tap < 9; ++tap) {
      const auto values = widened(taps[tap]);
      where = map([&](float value, float top, int pixel) { return value > top ? pixels[tap] : pixel; },
                  values, best, where);
      best = map([](float value, float top) { return fmaxf(value, top); }, values, best);
    }
    const Index first = ((at.outer * y.shape[2]) + at.middle) * channels;
    at.store(&y[first], best);
    at.store(&positions[first], where);
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
