// GRN's steps for one sample. They stand between large kernels and are bound by latency, so a thread takes
// eight hidden channels at once.
#pragma once

#include "cuda/ptx/async_copy.cuh"
#include "ops/convnext/portable/float_octets.cuh"

namespace nearlight::convnext::gpu {

/// Calls visit(k) for the first hidden channel of each of the thread's octets.
template <int Threads, class Visit>
__device__ void for_each_hidden_octet(int hidden, const Visit& visit) {
#pragma unroll 1
  for (int k = cuda::thread_index() * cuda::Octet::kSize; k < hidden; k += Threads * cuda::Octet::kSize)
    visit(k);
}

/// Calls use(k, κ) for the thread's octets, and returns m. Every thread of the block calls it. `norms_of(k)`
/// gives g, and is called once for each octet, and not at all without GRN. `scratch` holds K floats.
template <int Threads, class Problem, class Norms, class Use>
__device__ float compute_response(const Problem& problem, float* scratch, const Norms& norms_of,
                                  const Use& use) {
  const int hidden = problem.shape.hidden;
  if (!problem.parameters.has_grn()) {
    for_each_hidden_octet<Threads>(hidden, [&](int k) { use(k, cuda::Octet::ones()); });
    return 1;
  }
  float total = 0;
  for_each_hidden_octet<Threads>(hidden, [&](int k) {
    ptx::prefetch_to_l2(problem.parameters.grn_weight + k);
    const cuda::Octet g = norms_of(k);
    cuda::store_octet(scratch + k, g);
#pragma unroll
    for (const float each : g.values) total += each;
  });
  const float m = cuda::sum_over_block<Threads>(total) / static_cast<float>(hidden) + problem.grn_eps;
  for_each_hidden_octet<Threads>(hidden, [&](int k) {
    cuda::Octet values = cuda::load_octet(scratch + k);
    const cuda::Octet gamma = cuda::load_unaligned_octet(problem.parameters.grn_weight + k);
#pragma unroll
    for (int i = 0; i < cuda::Octet::kSize; ++i) values[i] = fmaf(gamma[i], values[i] / m, 1);
    use(k, values);
  });
  return m;
}

/// The same for the forward pass, whose g comes from the parts of Σ A².
template <int Threads, class Call, class Use>
__device__ void respond_to_squares(const Call& call, int sample, const Use& use) {
  const std::int64_t hidden = call.problem.shape.hidden;
  const std::int64_t first = sample * hidden;
  const int slices = call.plan.slices.per_sample;
  const auto norms_of = [&](int k) {
    const cuda::Octet scales = cuda::load_octet(call.scratch.square_scales + k);
    cuda::Octet g = sum_octets(call.scratch.square_parts + first * slices + k, hidden, slices);
#pragma unroll
    for (int i = 0; i < cuda::Octet::kSize; ++i) g[i] = sqrtf(g[i]) / scales[i];
    store_unaligned_octet(call.scratch.global_norm + first + k, g);
    return g;
  };
  compute_response<Threads>(call.problem, call.scratch.response + first, norms_of, use);
}

}  // namespace nearlight::convnext::gpu
