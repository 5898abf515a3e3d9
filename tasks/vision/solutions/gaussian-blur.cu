// Down and then across. In both passes a thread slides a window of eight values along the filter.
#include "kit/gpu/place.cuh"
#include "kit/gpu/stencil.cuh"
#include "kit/gpu/team.cuh"

using namespace nearlight::kit;

namespace {

constexpr int kRun = 8;

__device__ Floats<kRun> filtered(const float* first, int stride, const float* weights, int taps) {
  auto window = pack_of<kRun>([&](int at) { return at == 0 ? 0 : first[(at - 1) * stride]; });
  Floats<kRun> sums{};
#pragma unroll 8
  for (int tap = 0; tap < taps; ++tap) {
    window = pack_of<kRun>(
        [&](int at) { return at + 1 < kRun ? window[(at + 1) % kRun] : first[(tap + at) * stride]; });
    sums = sums + (window * weights[tap]);
  }
  return sums;
}

void solve(Call& call) {
  const auto images = call.input<float, 4>(0);
  const auto sigmas = call.input<float, 1>(1);
  const int reach = int_input(call, 2);
  const auto blurred = call.output<float, 4>(0);
  const int channels = extent(images, 1);
  const int height = extent(images, 2);
  const int width = extent(images, 3);
  const Array<float, 3> planes{
      images.data, {images.shape[0] * channels, height, width}, {images.strides[1], width, 1}};
  for_tiles<Border::mirrored>(call, planes, reach, [=] __device__(Tile<float> tile, int thread) {
    __shared__ float weights[3 * kLanes];
    const int taps = (2 * reach) + 1;
    if (thread < kLanes) {
      const float inverse = 1 / sigmas[tile.plane / channels];
      const auto own = pack_of<3>([&](int turn) {
        const int tap = (turn * kLanes) + thread;
        const float distance = static_cast<float>(tap - reach) * inverse;
        return tap < taps ? quick_exp(-0.5F * distance * distance) : 0;
      });
      const float scale = 1 / Lanes(kLanes).total(sum_of(own));
      for (int turn = 0; turn < 3; ++turn) weights[(turn * kLanes) + thread] = own[turn] * scale;
    }
    __syncthreads();
    const int columns = kTileColumns + (2 * reach);
    for (int item = thread; item < columns * (kTileRows / kRun); item += kBlockThreads) {
      const int top = item / columns * kRun;
      const int x = item % columns;
      const Floats<kRun> sums = filtered(&tile(top - reach, x - reach), tile.pitch, weights, taps);
#pragma unroll
      for (int at = 0; at < kRun; ++at) tile.spare[((top + at) * tile.pitch) + x] = sums[at];
    }
    __syncthreads();
    const int y = thread % kTileRows;
    const int left = thread / kTileRows * kRun;
    const Floats<kRun> sums = filtered(tile.spare + (y * tile.pitch) + left, 1, weights, taps);
    if (tile.top + y < height)
      Place<kRun>{tile.left + left, 0, width}.store(
          &blurred[((Index{tile.plane} * height) + tile.top + y) * width], sums);
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
