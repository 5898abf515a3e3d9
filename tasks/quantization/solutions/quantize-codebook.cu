// Four lanes share a block of 64, and search the middles between the levels in shared memory.
#include "kit/gpu/map.cuh"
#include "kit/gpu/team.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto x = call.input<Bfloat16, 2>(0);
  const auto levels = call.input<float, 1>(1);
  const auto codes = call.output<Byte, 2>(0);
  const auto scales = call.output<float, 1>(1);
  const int quarters = count_as_int(4 * scales.size());
  for_blocks(call, nearlight::ceil_div(quarters, kBlockThreads), [=] __device__(int block, int thread) {
    __shared__ float middles[15];
    const int quarter = (block * kBlockThreads) + thread;
    const auto stored = fetch<16>(x.data + (Index{min(quarter, quarters - 1)} * 16));
    if (thread < 15) middles[thread] = (levels[thread] + levels[thread + 1]) / 2;
    __syncthreads();
    if (quarter >= quarters) return;
    const float scale = Lanes(4).largest(magnitude_of(widened(stored)));
    const Floats<16> ratios = widened(stored) * (1 / fmaxf(scale, 1e-30F));
    Stored<Byte, 8> packed{};
#pragma unroll
    for (int at = 0; at < 16; ++at) {
      const float ratio = ratios[at];
      const bool is_high = ratio > middles[7];
      unsigned code = (is_high ? 8 : 0) + (ratio > (is_high ? middles[11] : middles[3]) ? 4 : 0);
      if (ratio > middles[code + 1]) code += 2;
      if (ratio > middles[code]) code += 1;
      packed.words[at / 8] += code << (4 * ((at % 8) ^ 1));
    }
    if (quarter % 4 == 0) scales[quarter / 4] = scale;
    store(codes.data + (Index{quarter} * 8), packed);
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
