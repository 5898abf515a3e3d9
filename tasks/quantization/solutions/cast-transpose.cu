// A thread transposes 8 x 8 values in its registers. A warp's 64 x 32 fill whole sectors in both
// orientations.
#include "kit/gpu/codes.cuh"
#include "kit/gpu/map.cuh"
#include "kit/gpu/place.cuh"
#include "kit/gpu/team.cuh"

using namespace nearlight::kit;

namespace {

constexpr int kRows = 128;
constexpr int kColumns = 128;

void solve(Call& call) {
  const auto x = call.input<Bfloat16, 2>(0);
  const auto scale = call.input<float, 1>(1);
  const auto codes = call.output<Byte, 2>(0);
  const auto transposed = call.output<Byte, 2>(1);
  const auto largest = call.output<float, 1>(2);
  const int rows = extent(x, 0);
  const int columns = extent(x, 1);
  const int across = nearlight::ceil_div(columns, kColumns);
  fill_with_zeros(call, largest);
  for_blocks(call, Index{nearlight::ceil_div(rows, kRows)} * across, [=] __device__(int tile, int thread) {
    const int top = (tile / across * kRows) + (thread / 128 * 64) + (thread % 32 / 4 * 8);
    const int left = (tile % across * kColumns) + (thread % 128 / 32 * 32) + (thread % 4 * 8);
    const auto in_row = [&](int at) { return Place<8>{left, 0, top + at < rows ? columns : 0}; };
    const auto held = pack_of<8>([&](int at) { return in_row(at).fetch(&x(top + at, 0)); });
    const float factor = scale[0];
    const auto rounded = map([&](auto one) { return to_e4m3(widened(one) * factor); }, held);
    const float mine = max_of(map([](auto one) { return magnitude_of(widened(one)); }, held));
#pragma unroll
    for (int at = 0; at < 8; ++at) {
      in_row(at).store(&codes(top + at, 0), rounded[at]);
      Place<8>{top, 0, left + at < columns ? rows : 0}.store(
          &transposed(left + at, 0), pack_of<8>([&](int row) { return rounded[row][at]; }));
    }
    // The bits of floats that are not negative rise with them.
    const float of_tile = Team(kBlockThreads).total(Largest{mine}).value;
    if (thread == 0) atomicMax(reinterpret_cast<int*>(largest.data), __float_as_int(of_tile));
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
