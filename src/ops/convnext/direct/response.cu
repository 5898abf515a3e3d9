// GRN: g = ‖A‖₂, with a block for 16 hidden channels of a sample; then A·κ + β, with a block for a run of A.

#include "cuda/launch.cuh"
#include "cuda/ptx/grid_dependency.cuh"
#include "cuda/reduce.cuh"
#include "ops/convnext/direct/elements.cuh"
#include "ops/convnext/direct/steps.hpp"

namespace nearlight::convnext::direct {
namespace {
namespace response_kernels {

using namespace nearlight::cuda;

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kNormOctets = 2;  // a whole sector of each token
constexpr int kNormChannels = kNormOctets * Octet::kSize;
constexpr int kRunOctets = 2;  // a thread's
constexpr int kRun = kThreads * kRunOctets * Octet::kSize;

template <class T>
__global__ void __launch_bounds__(kThreads) direct_norms(const __grid_constant__ Call call) {
  __shared__ float warp_sums[kWarps][kNormChannels];
  ptx::let_next_kernel_start();
  const Shape& shape = call.problem.shape;
  const int groups = ceil_div(shape.hidden, kNormChannels);
  const std::int64_t sample = block_index() / groups;
  const int first = block_index() % groups * kNormChannels;
  const int k = min(first + thread_index() % kNormOctets * Octet::kSize, shape.hidden - Octet::kSize);
  prefetch_at<T>(call.parameters.grn_weight, k);
  prefetch_at<T>(call.parameters.grn_bias, k);
  ptx::wait_for_previous_kernel();

  Octet sums{};
#pragma unroll 8
  for (int token = thread_index() / kNormOctets; token < shape.sample_tokens();
       token += kThreads / kNormOctets) {
    const Octet a = octet_at<T>(call.activated, (sample * shape.sample_tokens() + token) * shape.hidden + k);
#pragma unroll
    for (int i = 0; i < Octet::kSize; ++i) sums[i] = fmaf(a[i], a[i], sums[i]);
  }
#pragma unroll
  for (int i = 0; i < Octet::kSize; ++i) {
    const float sum = sum_over_lanes<kNormOctets>(sums[i]);
    if (lane_index() < kNormOctets) warp_sums[warp_index()][lane_index() * Octet::kSize + i] = sum;
  }
  __syncthreads();
  if (thread_index() >= min(kNormChannels, shape.hidden - first)) return;
  call.global_norm[sample * shape.hidden + first + thread_index()] =
      sqrtf(sum_terms(0, kWarps, 1, [&](int warp) { return warp_sums[warp][thread_index()]; }));
}

__host__ __device__ int runs_per_sample(const Shape& shape) {
  return static_cast<int>(ceil_div(std::int64_t{shape.sample_tokens()} * shape.hidden, kRun));
}

template <class T>
__global__ void __launch_bounds__(kThreads) direct_response(const __grid_constant__ Call call) {
  ptx::let_next_kernel_start();
  const Shape& shape = call.problem.shape;
  const std::int64_t sample = block_index() / runs_per_sample(shape);
  const std::int64_t first = std::int64_t{block_index() % runs_per_sample(shape)} * kRun;
  const std::int64_t size = std::int64_t{shape.sample_tokens()} * shape.hidden;
  const float* norms = call.global_norm + sample * shape.hidden;
  T* activated = static_cast<T*>(call.activated) + sample * size;
  ptx::wait_for_previous_kernel();

  const float total = sum_over_block<kThreads>(
      sum_terms(thread_index(), shape.hidden, kThreads, [&](int k) { return norms[k]; }));
  const float mean = total / static_cast<float>(shape.hidden) + call.problem.grn_eps;
#pragma unroll
  for (int turn = 0; turn < kRunOctets; ++turn) {
    const std::int64_t offset = first + (turn * kThreads + thread_index()) * Octet::kSize;
    if (offset >= size) return;
    const auto k = static_cast<int>(offset % shape.hidden);
    const Octet g = load_octet(norms + k);
    const Octet gamma = octet_at<T>(call.parameters.grn_weight, k);
    const Octet beta = octet_at<T>(call.parameters.grn_bias, k);
    Octet a = load_octet(activated + offset);
#pragma unroll
    for (int i = 0; i < Octet::kSize; ++i) a[i] = fmaf(a[i], fmaf(gamma[i], g[i] / mean, 1), beta[i]);
    store_octet(activated + offset, a);
  }
}

}  // namespace response_kernels
}  // namespace

void launch_response(const Call& call, StreamView stream) {
  using namespace response_kernels;
  const Shape& shape = call.problem.shape;
  const std::int64_t batch = shape.batch;
  cuda::with_element_type(call.problem.dtype, [&]<class T>(T) {
    launch<direct_norms<T>>({"direct_norms", stream, batch * ceil_div(shape.hidden, kNormChannels), kThreads},
                            call);
    launch<direct_response<T>>({"direct_response", stream, batch * runs_per_sample(shape), kThreads}, call);
  });
}

}  // namespace nearlight::convnext::direct
