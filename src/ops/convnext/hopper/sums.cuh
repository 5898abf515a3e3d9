// Adds up the workers' parts in a fixed order. Each of 128 blocks completes a 128th of every gradient:
//   dW2 = Σ P·κ + db2 ⊗ β,   dW1 = Q·wl + db1 ⊗ bl,   dβ = db2 W2.
#pragma once

#include "cuda/reduce.cuh"
#include "ops/convnext/hopper/steps.hpp"

namespace nearlight::convnext::hopper {

using namespace nearlight::cuda;

/// The two hidden channels and two channels whose sums one thread of `mlp_gradient` kept in one vector. The
/// constructor reads only arguments, so it may run before that kernel has ended.
class WeightSum {
 public:
  static constexpr int kThreads = 2 * 128;  // for W2, then for W1

  __device__ WeightSum(const Call& call, int thread) : call_(call), is_project_(thread < kThreads / 2) {
    const BackwardProblem& problem = call.problem;
    vector_ = block_index() * 128 + thread % 128;
    hidden_ = vector_ / (16 * kHiddenThreads) * kSliceHidden + vector_ % kHiddenThreads / 4 * 2;
    channel_ = vector_ / kHiddenThreads % 16 * 8 + vector_ % 4 * 2;
    if (is_project_) {
      shift_ = {problem.grn_bias(hidden_), problem.grn_bias(hidden_ + 1)};
    } else {
      shift_ = {problem.norm_bias(channel_), problem.norm_bias(channel_ + 1)};
      scale_ = {problem.parameters.norm_weight[channel_], problem.parameters.norm_weight[channel_ + 1]};
    }
  }

  __device__ void run() const {
    const Scratch& scratch = call_.scratch;
    const int parts = call_.plan.workers;
    const float4 sum =
        sum_parts<float4, 16>((is_project_ ? scratch.project_weight : scratch.expand_weight) + vector_ * 4,
                              kHidden * kChannels, 0, parts, 1);
    // Lanes that need the same bias share its parts.
    if (is_project_) {
      float2 bias = sum_parts<float2, 8>(scratch.project_bias + channel_, kChannels, lane_index() / 4,
                                         parts * kFeeds, 8);
      bias = {sum_over_lanes<4>(bias.x), sum_over_lanes<4>(bias.y)};
      float* to = call_.problem.grad.project_weight + channel_ * kHidden + hidden_;
      to[0] = fmaf(bias.x, shift_.x, sum.x);
      to[1] = fmaf(bias.x, shift_.y, sum.z);
      to[kHidden] = fmaf(bias.y, shift_.x, sum.y);
      to[kHidden + 1] = fmaf(bias.y, shift_.y, sum.w);
    } else {
      float2 bias = sum_parts<float2, 8>(scratch.expand_bias + hidden_, kHidden, lane_index() % 4, parts, 4);
      bias = {sum_over_lanes<1, 4>(bias.x), sum_over_lanes<1, 4>(bias.y)};
      float* to = call_.problem.grad.expand_weight + hidden_ * kChannels + channel_;
      to[0] = fmaf(bias.x, shift_.x, sum.x * scale_.x);
      to[1] = fmaf(bias.x, shift_.y, sum.y * scale_.y);
      to[kChannels] = fmaf(bias.y, shift_.x, sum.z * scale_.x);
      to[kChannels + 1] = fmaf(bias.y, shift_.y, sum.w * scale_.y);
      if (channel_ == 0) {
        call_.problem.grad.expand_bias[hidden_] = bias.x;
        call_.problem.grad.expand_bias[hidden_ + 1] = bias.y;
      }
    }
  }

 private:
  const Call& call_;
  bool is_project_;
  int vector_;
  int hidden_;
  int channel_;
  float2 shift_;
  float2 scale_{};
};

/// Stores the sum over a warp's lanes.
__device__ inline void store_sums(float* to, float4 lane_sums) {
  const float sums[4] = {lane_sums.x, lane_sums.y, lane_sums.z, lane_sums.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float sum = sum_over_lanes(sums[i]);
    if (lane_index() == 0) to[i] = sum;
  }
}

/// For one warp: dβ of the block's four hidden channels, and db2.
__device__ inline void sum_biases(const Call& call) {
  const BackwardProblem& problem = call.problem;
  const int hidden = block_index() * 4;
  const int channel = lane_index() * 4;
  float4 weights[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    weights[i] = __ldg(reinterpret_cast<const float4*>(problem.parameters.project_weight +
                                                       (channel + i) * kHidden + hidden));
  const float4 sum =
      sum_parts<float4, 16>(call.scratch.project_bias + channel, kChannels, 0, call.plan.workers * kFeeds, 1);
  const float bias[4] = {sum.x, sum.y, sum.z, sum.w};
  float4 total{};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float4 w = weights[i];
    total = total + float4{w.x * bias[i], w.y * bias[i], w.z * bias[i], w.w * bias[i]};
    if (block_index() == 0) problem.grad.project_bias[channel + i] = bias[i];
  }
  store_sums(problem.grad.grn_bias + hidden, total);
}

/// For one warp: dγ of the block's four hidden channels, and in the first 64 blocks four of dwl or dbl.
__device__ inline void sum_norms(const Call& call) {
  const ParameterPointers<float>& grad = call.problem.grad;
  const Scratch& scratch = call.scratch;
  const int first = block_index() * 4;
  const bool of_bias = first >= kChannels;
  const float4 grn =
      sum_parts<float4, 1>(scratch.grn_weight + first, kHidden, lane_index(), call.plan.workers, kWarpSize);
  if (first < 2 * kChannels) {
    store_sums((of_bias ? grad.norm_bias : grad.norm_weight) + first % kChannels,
               sum_parts<float4, 4>((of_bias ? scratch.norm_bias : scratch.norm_weight) + first % kChannels,
                                    kChannels, lane_index(), call.plan.workers * kSlices, kWarpSize));
  }
  store_sums(grad.grn_weight + first, grn);
}

/// For one warp, in `fast`: most of what rounding dZ took from the block's channel of dbd = Σ r·wl·e − ….
/// db1 W1 is Σ e without that rounding, and dbl is Σ e with it. Their difference is weighted by a worker's
/// least r, so that no token's error is overpaid. It has not been through LayerNorm's step, which may remove
/// most of it, so it is capped near the size of the error that it mends.
__device__ inline float dwconv_bias_lost_to_rounding(const Call& call) {
  constexpr float kCap = 3e-4F;  // of √Σ du²; the error's standard deviation is 2e-4 of that
  const Scratch& scratch = call.scratch;
  const int channel = block_index();
  const float weight = __ldg(call.problem.parameters.norm_weight + channel);
  float total = 0;
  float squares = 0;
#pragma unroll 1
  for (int worker = lane_index(); worker < call.plan.workers; worker += kWarpSize) {
    const float4 r = __ldcg(reinterpret_cast<const float4*>(scratch.least_rstd) + worker);
    float lost = 0;
#pragma unroll
    for (int i = 0; i < kWorkerBiasParts; ++i)
      lost += __ldcg(scratch.unrounded_norm_bias + (worker * kWorkerBiasParts + i) * kChannels + channel);
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      const int place = (worker * kSlices + i) * kChannels + channel;
      lost -= __ldcg(scratch.norm_bias + place);
      squares += __ldcg(scratch.grad_conv_squares + place);
    }
    total = fmaf(fminf(fminf(r.x, r.y), fminf(r.z, r.w)), lost, total);
  }
  squares = sum_over_lanes(squares);
  const float cap = isfinite(squares) ? kCap * sqrtf(squares) : 0.0F;
  return fminf(fmaxf(weight * sum_over_lanes(total), -cap), cap);
}

}  // namespace nearlight::convnext::hopper
