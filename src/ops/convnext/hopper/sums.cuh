// Adds up the workers' parts in a fixed order. Each of 128 blocks completes its share of the gradients:
//   dW2 = Σ P·κ + db2 ⊗ β,   dW1 = Q·wl + db1 ⊗ bl,   dβ = db2 W2,   dwl = Σ_k Q·W1,   dbl = db1 W1.
#pragma once

#include "cuda/ptx/cluster.cuh"
#include "cuda/reduce.cuh"
#include "ops/convnext/hopper/steps.hpp"

namespace nearlight::convnext::hopper {

using namespace nearlight::cuda;

/// A block takes two channels of one weight's gradient, and each of its threads two hidden channels of them.
/// The constructor reads only arguments, so it may run before the parts are complete.
class WeightSum {
 public:
  static constexpr int kThreads = kHidden / 2;
  static constexpr int kWarps = kThreads / kWarpSize;
  using WarpSums = float[kWarps * 4];

  __device__ WeightSum(const Call& call, int thread) : call_(call), hidden_(2 * thread) {
    const BackwardProblem& problem = call.problem;
    if (is_project()) {
      shift_ = {problem.grn_bias(hidden_), problem.grn_bias(hidden_ + 1)};
      return;
    }
    shift_ = {problem.norm_bias(channel()), problem.norm_bias(channel() + 1)};
    scale_ = {problem.parameters.norm_weight[channel()], problem.parameters.norm_weight[channel() + 1]};
#pragma unroll
    for (int h = 0; h < 2; ++h)
      weights_[h] = __ldg(reinterpret_cast<const float2*>(problem.parameters.expand_weight +
                                                          (hidden_ + h) * kChannels + channel()));
  }

  __device__ void run(WarpSums& warp_sums, int barrier) const {
    const Scratch& scratch = call_.scratch;
    const float* weight_parts =
        (is_project() ? scratch.project_weight : scratch.expand_weight) + channel() * kHidden + 2 * hidden_;
    // db2 has a part for every feed, and neighbouring lanes share them.
    const float* bias_parts = is_project()
                                  ? scratch.project_bias + channel() + lane_index() % kFeeds * kChannels
                                  : scratch.expand_bias + hidden_;
    const int bias_size = is_project() ? kFeeds * kChannels : kHidden;
    const Sums sums = sum_loaded<Sums, 16>(0, call_.plan.workers, 1, [&](int part) {
      return Sums{__ldcg(reinterpret_cast<const float4*>(weight_parts + part * kHidden * kChannels)),
                  __ldcg(reinterpret_cast<const float2*>(bias_parts + part * bias_size))};
    });
    if (is_project()) {
      store_project_weight(sums.weight,
                           {sum_over_lanes<1, kFeeds>(sums.bias.x), sum_over_lanes<1, kFeeds>(sums.bias.y)});
    } else {
      store_expand_weight(sums.weight, sums.bias);
      store_norm_parameters(sums.weight, sums.bias, warp_sums, barrier);
    }
  }

 private:
  struct Sums {
    float4 weight;
    float2 bias;

    __device__ Sums operator+(const Sums& other) const {
      return {cuda::operator+(weight, other.weight), cuda::operator+(bias, other.bias)};
    }
  };

  __device__ static bool is_project() { return block_index() % 2 == 0; }
  __device__ static int channel() { return block_index() / 2 * 2; }

  __device__ void store_project_weight(float4 sum, float2 bias) const {
    float* to = call_.problem.grad.project_weight + channel() * kHidden + hidden_;
    to[0] = fmaf(bias.x, shift_.x, sum.x);
    to[1] = fmaf(bias.x, shift_.y, sum.z);
    to[kHidden] = fmaf(bias.y, shift_.x, sum.y);
    to[kHidden + 1] = fmaf(bias.y, shift_.y, sum.w);
  }

  __device__ void store_expand_weight(float4 sum, float2 bias) const {
    float* to = call_.problem.grad.expand_weight + hidden_ * kChannels + channel();
    to[0] = fmaf(bias.x, shift_.x, sum.x * scale_.x);
    to[1] = fmaf(bias.x, shift_.y, sum.y * scale_.y);
    to[kChannels] = fmaf(bias.y, shift_.x, sum.z * scale_.x);
    to[kChannels + 1] = fmaf(bias.y, shift_.y, sum.w * scale_.y);
    if (channel() == 0) {
      call_.problem.grad.expand_bias[hidden_] = bias.x;
      call_.problem.grad.expand_bias[hidden_ + 1] = bias.y;
    }
  }

  __device__ void store_norm_parameters(float4 sum, float2 bias, WarpSums& warp_sums, int barrier) const {
    float terms[4] = {fmaf(sum.x, weights_[0].x, sum.z * weights_[1].x),
                      fmaf(sum.y, weights_[0].y, sum.w * weights_[1].y),
                      fmaf(bias.x, weights_[0].x, bias.y * weights_[1].x),
                      fmaf(bias.x, weights_[0].y, bias.y * weights_[1].y)};
    const float warp_sum = sum_over_lanes<4>(scatter_sums<1>(terms));
    if (lane_index() < 4) warp_sums[warp_index() % kWarps * 4 + lane_index()] = warp_sum;
    ptx::meet(barrier, kThreads);
    if (warp_index() % kWarps != 0) return;
    const float total = sum_over_lanes<4>(warp_sums[lane_index()]);
    const ParameterPointers<float>& grad = call_.problem.grad;
    if (lane_index() < 4)
      (lane_index() < 2 ? grad.norm_weight : grad.norm_bias)[channel() + lane_index() % 2] = total;
  }

  const Call& call_;
  int hidden_;
  float2 shift_;
  float2 scale_{};
  float2 weights_[2] = {};
};

/// Sum `index` of the block's channel.
__device__ inline void store_depthwise_sum(const Call& call, int index, float sum, float lost_bias = 0) {
  const ParameterPointers<float>& grad = call.problem.grad;
  const bool is_tap = index < kFilterTaps;
  *(is_tap ? grad.dwconv_weight + block_index() * kFilterTaps + index : grad.dwconv_bias + block_index()) =
      is_tap ? sum : sum + lost_bias;
}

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

/// For one warp: dγ of the block's four hidden channels.
__device__ inline void sum_grn_weight(const Call& call) {
  const int first = block_index() * 4;
  store_sums(call.problem.grad.grn_weight + first,
             sum_parts<float4, 1>(call.scratch.grn_weight + first, kHidden, lane_index(), call.plan.workers,
                                  kWarpSize));
}

/// For one warp, in `fast`: most of what rounding dZ took from the block's channel of dbd = Σ r·e − ….
/// db1 V is Σ e without that rounding. The difference is weighted by a worker's
/// least r, so that no token's error is overpaid. It has not been through LayerNorm's step, which may remove
/// most of it, so it is capped near the size of the error that it mends.
__device__ inline float dwconv_bias_lost_to_rounding(const Call& call) {
  constexpr float kCap = 3e-4F;  // of √Σ du²; the error's standard deviation is 2e-4 of that
  const Scratch& scratch = call.scratch;
  const int channel = block_index();
  float total = 0;
  float squares = 0;
#pragma unroll 1
  for (int worker = lane_index(); worker < call.plan.workers; worker += kWarpSize) {
    const float4 r = __ldcg(reinterpret_cast<const float4*>(scratch.least_rstd) + worker);
    float lost = 0;
#pragma unroll
    for (int i = 0; i < kWorkerBiasParts; ++i)
      lost += __ldcg(scratch.unrounded_sums + (worker * kWorkerBiasParts + i) * kChannels + channel);
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      const int place = (worker * kSlices + i) * kChannels + channel;
      lost -= __ldcg(scratch.rounded_sums + place);
      squares += __ldcg(scratch.grad_conv_squares + place);
    }
    total = fmaf(fminf(fminf(r.x, r.y), fminf(r.z, r.w)), lost, total);
  }
  squares = sum_over_lanes(squares);
  const float cap = isfinite(squares) ? kCap * sqrtf(squares) : 0.0F;
  return fminf(fmaxf(sum_over_lanes(total), -cap), cap);
}

}  // namespace nearlight::convnext::hopper
