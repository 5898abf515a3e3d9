// A block has a chunk in 128 channels, and each warp eight of its tokens.
#include "kit/gpu/map.cuh"
#include "kit/gpu/place.cuh"

using namespace nearlight::kit;

namespace {

constexpr int kChunk = 64;
constexpr int kWarps = kBlockThreads / kLanes;
constexpr int kTokens = kChunk / kWarps;

// log(1 + e) is 2 atanh(e / (2 + e)), whose series is short for e up to 1.
__device__ float log_sigmoid(float x) {
  const float e = quick_exp(-fabsf(x));
  const float s = e * ptx::reciprocal(2 + e);
  const float z = s * s;
  return fminf(x, 0) -
         (s * (2 + (z * (2.0F / 3 +
                         (z * (2.0F / 5 + (z * (2.0F / 7 + (z * (2.0F / 9 + (z * (2.0F / 11))))))))))));
}

void solve(Call& call) {
  const auto gates = call.input<Bfloat16, 3>(0);
  const float scale = float_input(call, 1);
  const auto logs = call.output<float, 3>(0);
  const int tokens = extent(gates, 1);
  const int channels = extent(gates, 2);
  const int chunks = nearlight::ceil_div(tokens, kChunk);
  const int pieces = nearlight::ceil_div(channels, kLanes * 4);
  for_blocks(call, gates.shape[0] * chunks * pieces, [=] __device__(int block, int thread) {
    __shared__ Stored<float, 4> totals[kWarps][kLanes];
    const int warp = thread / kLanes;
    const int lane = thread % kLanes;
    const int first = (block / pieces % chunks * kChunk) + (warp * kTokens);
    const Index start = ((Index{block / pieces / chunks} * tokens) + first) * channels;
    const auto place = [&](int step) {
      return Place<4>{((block % pieces * kLanes) + lane) * 4, 0, first + step < tokens ? channels : 0};
    };
    const auto held =
        pack_of<kTokens>([&](int step) { return place(step).fetch(&gates[start + (step * channels)]); });
    Floats<4> sum{};
    const auto sums = pack_of<kTokens>([&](int step) {
      return sum = sum + map([](float gate) { return log_sigmoid(gate); }, widened(held[step]));
    });
    totals[warp][lane] = narrowed<float>(sum);
    __syncthreads();
    Floats<4> before{};
    for (int earlier = 0; earlier < warp; ++earlier) before = before + widened(totals[earlier][lane]);
#pragma unroll
    for (int step = 0; step < kTokens; ++step)
      place(step).store(&logs[start + (step * channels)], (before + sums[step]) * scale);
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
