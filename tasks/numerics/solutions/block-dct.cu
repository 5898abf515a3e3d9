// A thread transforms an 8 x 8 block in its registers. The results leave through shared memory, in their
// order.
#include "kit/gpu/map.cuh"

using namespace nearlight::kit;

namespace {

constexpr int kThreads = 64;

// The orthonormal basis: cos((2 place + 1) frequency pi / 16) / 2, and less for the frequency 0.
__device__ float basis(int frequency, int place) {
  const Floats<9> halves{{0.35355339059F, 0.49039264020F, 0.46193976626F, 0.41573480615F, 0.35355339059F,
                          0.27778511651F, 0.19134171618F, 0.09754516101F, 0}};
  const int angle = 16 - abs(16 - (((2 * place) + 1) * frequency % 32));
  return angle > 8 ? -halves[16 - angle] : halves[angle];
}

// Even frequencies are symmetric about the middle, and odd ones antisymmetric.
__device__ __forceinline__ Floats<8> transformed(const Floats<8>& x) {
  return pack_of<8>([&](int frequency) {
    return sum_of(pack_of<4>([&](int at) {
      return basis(frequency, at) * (frequency % 2 == 0 ? x[at] + x[7 - at] : x[at] - x[7 - at]);
    }));
  });
}

void solve(Call& call) {
  const auto planes = call.input<Byte, 3>(0);
  const auto table = call.input<float, 2>(1);
  const auto coefficients = call.output<float, 5>(0);
  const int count = count_as_int(coefficients.size() / 64);
  const Divisor across(coefficients.shape[2]);
  for_blocks<kThreads>(call, nearlight::ceil_div(count, kThreads), [=] __device__(int block, int thread) {
    __shared__ Stored<float, 4> results[kThreads][17];
    const int own = min((block * kThreads) + thread, count - 1);
    const Byte* const corner =
        &planes[((across.quotient(own) * planes.shape[2]) + across.remainder(own)) * 8];
    const auto pixels = pack_of<8>([&](int row) { return fetch<8>(corner + (row * planes.shape[2])); });
    const Floats<4> inverses =
        map([](float one) { return ptx::reciprocal(one); }, load<4>(&table[thread % 16 * 4]));
    const auto columns = pack_of<8>([&](int column) {
      return transformed(pack_of<8>(
          [&](int row) { return __int_as_float(pixels[row][column] | 0x4B000000) - (0x1p23F + 128); }));
    });
#pragma unroll
    for (int row = 0; row < 8; ++row) {
      const Floats<8> done = transformed(pack_of<8>([&](int column) { return columns[column][row]; }));
      for (int half = 0; half < 2; ++half)
        results[thread][(2 * row) + half] =
            narrowed<float>(pack_of<4>([&](int at) { return done[(4 * half) + at]; }));
    }
    __syncthreads();
#pragma unroll
    for (int turn = 0; turn < 16; ++turn) {
      const int other = (turn * kThreads / 16) + (thread / 16);
      if (const Index number = (Index{block} * kThreads) + other; number < count)
        store(&coefficients[(number * 64) + (thread % 16 * 4)],
              widened(results[other][thread % 16]) * inverses);
    }
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
