// A thread has a few 2 x 2 blocks of pixels. Its results leave through shared memory, so that stores fill
// sectors.
#include "kit/gpu/map.cuh"

using namespace nearlight::kit;

namespace {

constexpr float kRounder = 0x1.8p23F;  // a sum with it has a whole number in its low bits

__device__ float from_byte(int byte, float zero) {
  return __int_as_float(byte | 0x4B400000) - (kRounder + zero);
}
__device__ int to_byte(float share) { return __float_as_int(fmaf(__saturatef(share), 255, kRounder)); }

template <int Pixels>
void convert(const Call& call) {
  constexpr int kThreads = 128;
  const auto luma = call.input<Byte, 3>(0);
  const auto chroma = call.input<Byte, 4>(1);
  const auto rgb = call.output<Byte, 4>(0);
  const int across = extent(luma, 2) / Pixels;
  const int pieces = nearlight::ceil_div(across, kThreads);
  for_blocks<kThreads>(
      call, chroma.shape[0] * chroma.shape[1] * pieces, [=] __device__(int block, int thread) {
        __shared__ Stored<Byte, Pixels> thirds[2][3 * kThreads];
        const Index pair = block / pieces;
        const int first = block % pieces * kThreads;
        const auto start_of = [&](Index row) { return ((row * across) + first) * Pixels; };
        const int count = min(across - first, kThreads);
        const int own = min(thread, count - 1) * Pixels;
        const auto colours = fetch<Pixels>(&chroma[start_of(pair) + own]);
        const auto lights =
            pack_of<2>([&](int row) { return fetch<Pixels>(&luma[start_of((2 * pair) + row) + own]); });
        const auto shade = [&](int row, int pixel, int channel) {
          const float u = from_byte(colours[pixel & ~1], 128);
          const float v = from_byte(colours[pixel | 1], 128);
          const Floats<3> tints{
              {1.5748F / 224 * v, (-0.18732427F / 224 * u) - (0.46812427F / 224 * v), 1.8556F / 224 * u}};
          return to_byte(fmaf(from_byte(lights[row][pixel], 16), 1.0F / 219, tints[channel]));
        };
#pragma unroll
        for (int at = 0; at < 6; ++at) {
          thirds[at / 3][(3 * thread) + (at % 3)] = narrowed<Byte>(pack_of<Pixels>([&](int next) {
            const int byte = (at % 3 * Pixels) + next;
            return shade(at / 3, byte / 3, byte % 3);
          }));
        }
        __syncthreads();
#pragma unroll
        for (int at = 0; at < 6; ++at) {
          if (const int third = (at % 3 * kThreads) + thread; third < 3 * count)
            store(&rgb[(3 * start_of((2 * pair) + (at / 3))) + (third * Pixels)], thirds[at / 3][third]);
        }
      });
}

void solve(Call& call) {
  if (call.input<Byte, 3>(0).shape[2] % 8 == 0) {
    convert<8>(call);
  } else {
    convert<2>(call);
  }
}

}  // namespace

NEARLIGHT_ENTRY(solve)
