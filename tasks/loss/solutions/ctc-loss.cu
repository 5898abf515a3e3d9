// A block has a sample, and a thread a state. The emissions are fetched many frames ahead.
#include "kit/gpu/map.cuh"

using namespace nearlight::kit;

namespace {

constexpr int kAhead = 16;
constexpr float kImpossible = -1e30F;

__device__ float log_sum(float a, float b, float c) {
  const float top = fmaxf(a, fmaxf(b, c));
  return top + quick_log(quick_exp(a - top) + quick_exp(b - top) + quick_exp(c - top));
}

void solve(Call& call) {
  const auto logs = call.input<float, 3>(0);
  const auto labels = call.input<int, 2>(1);
  const auto frames = call.input<int, 1>(2);
  const auto lengths = call.input<int, 1>(3);
  const auto loss = call.output<float, 1>(0);
  require(2 * labels.shape[1] < kBlockThreads, "this solution takes at most 127 labels");
  for_blocks(call, loss.size(), [=] __device__(int sample, int state) {
    __shared__ float alphas[2][kBlockThreads + 2];
    const int count = frames[sample];
    const int last = 2 * lengths[sample];
    const int label = state % 2 == 1 && state < last ? labels(sample, state / 2) : 0;
    const bool may_skip = label != 0 && state > 1 && label != labels(sample, (state / 2) - 1);
    const auto emissions = [&](int first) {
      return pack_of<kAhead>([&](int step) { return logs(min(first + step, count - 1), sample, label); });
    };
    if (state < 2) alphas[0][state] = alphas[1][state] = kImpossible;
    float alpha = state == 0 ? 0 : kImpossible;
    Floats<kAhead> next = emissions(0);
    for (int first = 0; first < count; first += kAhead) {
      const Floats<kAhead> emitted = next;
      next = emissions(first + kAhead);
#pragma unroll
      for (int step = 0; step < kAhead; ++step) {
        float* const own = &alphas[step % 2][state + 2];
        *own = alpha;
        __syncthreads();
        if (first + step < count)
          alpha = emitted[step] + log_sum(alpha, own[-1], may_skip ? own[-2] : kImpossible);
      }
    }
    alphas[0][state + 2] = alpha;
    __syncthreads();
    if (state == last) loss[sample] = -log_sum(alpha, alphas[0][state + 1], kImpossible);
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
