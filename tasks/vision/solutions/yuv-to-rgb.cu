// A spot is a few 2 x 2 blocks of pixels.
#include "kit/gpu/map.cuh"

using namespace nearlight::kit;

namespace {

constexpr float kRounder = 0x1.8p23F;  // a sum with it has a whole number in its low bits

__device__ float from_byte(int byte, float zero) {
  return __int_as_float(byte | 0x4B400000) - (kRounder + zero);
}
__device__ int to_byte(float share) { return __float_as_int(fmaf(__saturatef(share), 255, kRounder)); }

void solve(Call& call) {
  const auto luma = call.input<Byte, 3>(0);
  const auto chroma = call.input<Byte, 4>(1);
  const auto rgb = call.output<Byte, 4>(0);
  for_packs<4>(call, {1, chroma.shape[0] * chroma.shape[1], chroma.shape[2]}, [=] __device__(auto at) {
    constexpr int kPixels = 2 * decltype(at)::kWidth;
    const auto first_of = [&](Index row) { return (row * luma.shape[2]) + (2 * at.column); };
    const auto colours = fetch<kPixels>(&chroma[first_of(at.middle)]);
    const auto lights =
        pack_of<2>([&](int row) { return fetch<kPixels>(&luma[first_of((2 * Index{at.middle}) + row)]); });
    const auto shade = [&](int row, int pixel, int channel) {
      const float u = from_byte(colours[pixel & ~1], 128);
      const float v = from_byte(colours[pixel | 1], 128);
      const Floats<3> tints{
          {1.5748F / 224 * v, (-0.18732427F / 224 * u) - (0.46812427F / 224 * v), 1.8556F / 224 * u}};
      return to_byte(fmaf(from_byte(lights[row][pixel], 16), 1.0F / 219, tints[channel]));
    };
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
      for (int first = 0; first < 3 * kPixels; first += kPixels) {
        store(&rgb[(3 * first_of((2 * Index{at.middle}) + row)) + first],
              pack_of<kPixels>([&](int next) { return shade(row, (first + next) / 3, (first + next) % 3); }));
      }
    }
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
