// The step between passes 1 and 2, for threads that hold two neighbouring hidden channels in fours.
#pragma once

#include "cuda/ptx/approximate.cuh"
#include "cuda/ptx/l2.cuh"
#include "ops/convnext/hopper/panel.cuh"
#include "ops/convnext/hopper/steps.hpp"

namespace nearlight::convnext::hopper {

/// Stores the thread's two hidden channels in row `row` of a matrix of such parts.
__device__ inline void store_hidden_pair(float* parts, std::int64_t row, int channel,
                                         const float (&pair)[2]) {
  if (fresh_lane() % 4 == 0) *reinterpret_cast<float2*>(parts + row * kHidden + channel) = {pair[0], pair[1]};
}

/// Where a worker's part of a weight's gradient has the thread's sums of a product, from `first_column` on.
__device__ inline float4* weight_part(float* parts, int worker, int channel, int first_column) {
  return reinterpret_cast<float4*>(parts) +
         ((worker * kChannels + first_column) / 2 + fresh_lane() % 4) * (kHidden / 2) + channel / 2;
}

template <int Count>
__device__ float4 vector_of(const float (&sums)[Count], int i) {
  return {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
}

/// Moves a product's sums to `weight_part`.
template <int Count>
__device__ void deposit_sums(float4* to, const float (&sums)[Count], bool adds) {
  constexpr int kStride = 4 * kHidden / 2;
  if (adds) {
#pragma unroll
    for (int i = 0; i < Count / 4; ++i) ptx::add_in_l2(to + i * kStride, vector_of(sums, i));
  } else {
#pragma unroll
    for (int i = 0; i < Count / 4; ++i) ptx::store_in_l2(to + i * kStride, vector_of(sums, i));
  }
}

/// A token's r, from what `rstd` holds for it.
__device__ inline float inverse_deviation(const InverseDeviation& rstd, float value) {
  return rstd.holds_variance ? ptx::inverse_root_approx(value + rstd.eps) : value;
}

/// What GRN makes of the thread's two hidden channels in one sample.
struct Response {
  float gamma[2];
  float norm[2];  // g
  float mean;     // m
  float scale;    // drop path's

  /// Other work may come between the loads and their first use.
  template <class Work>
  __device__ static Response load(const BackwardProblem& problem, int sample, int channel,
                                  const Work& meanwhile) {
    const float* norms = problem.global_norm + std::int64_t{sample} * kHidden;
    const float* gamma = problem.parameters.grn_weight + channel;
    const SampleScale& scale = problem.sample_scale;
    Response response{.gamma = {__ldg(gamma), __ldg(gamma + 1)},
                      .norm = {__ldg(norms + channel), __ldg(norms + channel + 1)},
                      .scale = scale.given ? __ldg(scale.values + sample) : 1.0F};
    float4 all[kHidden / 4 / kWarpSize];
#pragma unroll
    for (int i = 0; i < kHidden / 4 / kWarpSize; ++i)
      all[i] = __ldg(reinterpret_cast<const float4*>(norms) + i * kWarpSize + fresh_lane());
    meanwhile();
    float total = 0;
#pragma unroll
    for (const float4& g : all) total += (g.x + g.y) + (g.z + g.w);
    response.mean = fmaf(sum_over_lanes(total), 1.0F / kHidden, problem.grn_eps);
    if (scale.given) response.scale *= scale.factor;
    return response;
  }

  [[nodiscard]] __device__ float ratio(int h) const { return quick_quotient(norm[h], mean); }

  /// κ, with drop path's factor, which the panel of dy leaves out.
  [[nodiscard]] __device__ float gain(int h) const { return scale * fmaf(gamma[h], ratio(h), 1); }

  /// Stores a meeting's parts of s and t from the four lanes' `shares` of s, and adds to the thread's dγ.
  __device__ void publish(const Scratch& scratch, std::int64_t meeting, int channel, const float (&shares)[2],
                          float (&grn_weight)[2]) const {
    float s[2];
    float t = 0;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      s[h] = sum_over_lanes<1, 4>(shares[h]) * scale;
      grn_weight[h] = fmaf(ratio(h), s[h], grn_weight[h]);
      t = fmaf(quick_quotient(gamma[h] * s[h], mean), ratio(h), t);
    }
    store_hidden_pair(scratch.s, meeting, channel, s);
    t = sum_over_lanes<4>(t);
    if (fresh_lane() == 0) scratch.t[meeting * kWorkerWarps + channel / 16] = t;
  }

  /// q, from the parts of s of all workers that meet the sample.
  template <int Batch>
  __device__ void find_factors(const Call& call, int sample, int channel, float (&factors)[2]) const {
    const std::int64_t first = TokenSplit::meeting(call.plan.first_worker_of(sample), sample);
    const int parts = call.plan.last_worker_of(sample) - call.plan.first_worker_of(sample) + 1;
    const int in_group = fresh_lane() % 4;
    const float2 s =
        sum_parts<float2, Batch>(call.scratch.s + first * kHidden + channel, kHidden, in_group, parts, 4);
    float mean_t = 0;
    if (call.problem.grn_gradient == GrnGradient::exact) {
      const float4 t = sum_parts<float4, 4>(call.scratch.t + first * kWorkerWarps + fresh_lane() / 4 * 4,
                                            kWorkerWarps, in_group, parts, 4);
      mean_t = sum_over_lanes((t.x + t.y) + (t.z + t.w)) / kHidden;
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      factors[h] = call.problem.activation_factor(gamma[h] * sum_over_lanes<1, 4>(h == 0 ? s.x : s.y),
                                                  norm[h], mean, mean_t);
    }
  }
};

}  // namespace nearlight::convnext::hopper
