// A thread gathers for 2 x 2 pixels from the four windows that reach them, so nothing is cleared or added
// twice.
#include "kit/gpu/map.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto dy = call.input<Half, 4>(0);
  const auto positions = call.input<int, 4>(1);
  const auto dx = call.output<Half, 4>(0);
  const int rows = extent(dy, 1);
  const int columns = extent(dy, 2);
  const int height = extent(dx, 1);
  const int width = extent(dx, 2);
  const int channels = extent(dx, 3);
  const Divisor down(rows);
  for_packs<4>(call, {dy.shape[0] * rows, columns, channels}, [=] __device__(auto at) {
    const int p = down.remainder(at.outer);
    const int q = at.middle;
    const auto windows = pack_of<4>([&](int corner) {
      const Index row = at.outer + (p + 1 < rows ? corner / 2 : 0);
      return ((row * columns) + min(q + (corner % 2), columns - 1)) * channels;
    });
    const auto slopes = map([&](Index first) { return at.load(&dy[first]); }, windows);
    const auto winners = map([&](Index first) { return at.load(&positions[first]); }, windows);
#pragma unroll
    for (int pixel = 0; pixel < 4; ++pixel) {
      const int h = (2 * p) + (pixel / 2);
      const int w = (2 * q) + (pixel % 2);
      const auto shares = pack_of<4>([&](int corner) {
        const bool reaches = (corner & ~pixel) == 0 && p + (corner / 2) < rows && q + (corner % 2) < columns;
        return map([&](float slope, int winner) { return reaches && winner == (h * width) + w ? slope : 0; },
                   slopes[corner], winners[corner]);
      });
      if (h < height && w < width) at.store(&dx(down.quotient(at.outer), h, w, 0), sum_of(shares));
    }
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
