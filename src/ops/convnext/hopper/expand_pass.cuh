// Pass 2: for each tile dZ, which never leaves the multiprocessor, and from it Q = dZᵀ x̂ and db1. The tiles
// come in reverse, since pass 1 left the last ones in L2.
#pragma once

#include "ops/convnext/hopper/hidden.cuh"

namespace nearlight::convnext::hopper {

template <Precision Mode>
class ExpandPass {
 public:
  __device__ explicit ExpandPass(HiddenThread& thread) : thread_(thread), worker_(thread.worker) {}

  /// `wait_for_grid` returns once every worker has published its parts of s.
  template <class Wait>
  __device__ void run(const Wait& wait_for_grid) {
    const int tiles = worker_.tiles();
    int sample_start = tiles;  // the first tile of the sample whose factors are at hand
#pragma unroll 1
    for (int done = 0; done < tiles; ++done) {
      const int number = tiles - 1 - done;
      float grad[32];
      if (done > 0) thread_.wait_for_feed(kGradFeed);
      // One after the other, so that one's GELU runs beside the other's products.
      if (thread_.slabs.warpgroup() == 1) ptx::meet(kSecondGroupsTurn, kHiddenThreads);
      multiply_by_project_weight(grad);
      if (number > 0) Worker::tell_all(worker_.signals.feed_free[kGradFeed]);
      if (number < sample_start) {
        const int sample = worker_.tile(number).sample;
        sample_start = sample * worker_.call.plan.sample_tiles - worker_.first_tile();
        thread_.load_response(sample);
        if (done == 0) wait_for_grid();
        find_factors(sample);
        if constexpr (kFast) scale_for_half();
      }
      if (done > 0) thread_.slabs.wait(0);
      to_grad_expanded(grad);
      const bool starts_run = done % kRunTiles<Mode> == 0;
      const Fragments<ActivationForm<Mode>> grad_expanded(grad);

      // Q fills the wait for the panel of dZ, but after the last tile all wait for that panel.
      if (number == 0) hand_over(grad_expanded, done);
      thread_.wait_for_feed(kNormalizedFeed);
      start_product(thread_.sums, grad_expanded, worker_.panels.feeds[kNormalizedFeed], !starts_run);
      thread_.slabs.refill(0, number - 1);
      ptx::wait_for_products<0>(thread_.sums);
      if (number > 0) {
        Worker::tell_all(worker_.signals.feed_free[kNormalizedFeed]);
        hand_over(grad_expanded, done);
      }
      if (number == 0 || (done + 1) % kRunTiles<Mode> == 0) {
        if constexpr (kFast) thread_.scale_sums(scale_.inverse(), scale_.inverse());
        thread_.deposit(worker_.call.scratch.expand_weight, done >= kRunTiles<Mode>);
      }
    }
    const float unit = kFast ? scale_.inverse() : 1.0F;
    const float bias[2] = {sum_over_lanes<1, 4>(bias_[0]) * unit, sum_over_lanes<1, 4>(bias_[1]) * unit};
    HiddenThread::store_pair(worker_.call.scratch.expand_bias, Worker::index(), bias);
    if constexpr (kFast) store_unrounded_norm_bias(bias);
  }

 private:
  static constexpr bool kFast = Mode == Precision::fast;

  // (G W2)ᵀ, the small terms first.
  __device__ void multiply_by_project_weight(float (&grad)[32]) const {
    const std::uint64_t low = ptx::swizzled_operand(ptx::shared_address(&thread_.slabs.project_weight()));
    const std::uint64_t grad_y = ptx::swizzled_operand(worker_.panels.feeds[kGradFeed].address());
    constexpr int kStepBytes = kStepDepth * kRowBytes;
    ptx::begin_products();
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      ptx::multiply(grad, low + (step / 4 * sizeof(Slab) / 2 + step % 4 * kStepDepth * 2) / 16,
                    grad_y + step * kStepBytes / 16, step > 0);
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int step = i % 8;
      ptx::multiply(grad, thread_.project_weight[step / 4][step % 4],
                    grad_y + ((i < 8 ? kPlaneBytes : 0) + step * kStepBytes) / 16);
    }
    ptx::commit_products();
    if (thread_.slabs.warpgroup() == 0) ptx::arrive(kSecondGroupsTurn, kHiddenThreads);
    ptx::wait_for_products<0>(grad);
  }

  __device__ void to_grad_expanded(float (&grad)[32]) {
    const auto change = [&](float value, const gpu::Activation& activation, int i) {
      const int h = i / 2 % 2;
      value = gpu::expanded_gradient(value, activation, gain_[h], factor_[h]);
      bias_[h] += value;
      return value;
    };
    combine_with_gelu<Mode>(grad, thread_.slabs.at(0), worker_.call.problem.gelu, change);
  }

  __device__ void hand_over(const Fragments<ActivationForm<Mode>>& grad_expanded, int done) const {
    if (done > 0) ptx::meet(kGradExpandedFree + thread_.slabs.warpgroup(), 2 * kWarpgroup);
#pragma unroll
    for (int plane = 0; plane < ActivationForm<Mode>::kPlanes; ++plane)
      grad_expanded.template store<kHiddenWarps>(
          plane, worker_.panels.grad_expanded_address<Mode>() + plane * kPlaneBytes);
    if (kFast && HiddenThread::index() == 0) worker_.signals.grad_expanded_unit = scale_.inverse();
    ptx::publish_operands();
    ptx::arrive(kGradExpandedFull, kHiddenAndNorm);
  }

  // For `dwconv_bias_lost_to_rounding`. The norm role is still busy with the last tile.
  __device__ void store_unrounded_norm_bias(const float (&bias)[2]) const {
    constexpr int kParts = kWorkerBiasParts / kSlices;
    constexpr int kRows = kSliceHidden / kParts;
    const int index = HiddenThread::index();
    float* slice_bias = worker_.signals.expand_bias;
    if (Worker::in_group() < 2) slice_bias[index / 4 * 2 + index % 2] = index % 2 == 0 ? bias[0] : bias[1];
    ptx::meet(kAmongHidden, kHiddenThreads);
    const int first = index / kChannels * kRows;
    const float* weight = worker_.call.problem.parameters.expand_weight +
                          (Worker::slice() * kSliceHidden + first) * kChannels + index % kChannels;
    float sum = 0;
#pragma unroll 32
    for (int k = 0; k < kRows; ++k) sum = fmaf(slice_bias[first + k], __ldg(weight + k * kChannels), sum);
    worker_.call.scratch.unrounded_norm_bias[block_index() * kHiddenThreads + index] = sum;
  }

  // κ, and q from the parts of s of all workers that meet the sample.
  __device__ void find_factors(int sample) {
    const Call& call = worker_.call;
    const Response& response = thread_.response;
    const std::int64_t first = TokenSplit::meeting(call.plan.first_worker_of(sample), sample);
    const int parts = call.plan.last_worker_of(sample) - call.plan.first_worker_of(sample) + 1;
    const float2 s = sum_parts<float2, 8>(call.scratch.s + first * kHidden + HiddenThread::channel(), kHidden,
                                          Worker::in_group(), parts, 4);
    float mean_t = 0;
    if (call.problem.grn_gradient == GrnGradient::exact) {
      const float4 t = sum_parts<float4, 4>(call.scratch.t + first * kWorkerWarps + Worker::group() * 4,
                                            kWorkerWarps, Worker::in_group(), parts, 4);
      mean_t = sum_over_lanes((t.x + t.y) + (t.z + t.w)) / kHidden;
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      gain_[h] = response.gain(h);
      factor_[h] =
          call.problem.activation_factor(response.gamma[h] * sum_over_lanes<1, 4>(h == 0 ? s.x : s.y),
                                         response.norm[h], response.mean, mean_t);
    }
  }

  // Folds into κ and q a scale under which no dZ can overflow. The scale only ever shrinks, and the sums with
  // it.
  __device__ void scale_for_half() {
    constexpr float kSteepestSlope = 1.2F;  // GELU's, with room for the low parts of W2
    const float grad_peak =
        peak_over_lanes(__ldcg(worker_.call.scratch.grad_peaks + Worker::index() * kWorkerFeedWarps +
                               fresh_lane() % kWorkerFeedWarps));
    float bound = 0;
#pragma unroll
    for (int h = 0; h < 2; ++h)
      bound = fmaxf(bound, fmaf(fabsf(gain_[h]) * thread_.project_weight_reach, grad_peak,
                                fabsf(factor_[h]) * thread_.response.norm[h]));
    const HalfScale needed =
        HalfScale::over(bound * kSteepestSlope, worker_.signals.grad_expanded_peaks, kAmongHidden);
    if (needed.exponent > scale_.exponent) {
      const float change = needed.factor() * scale_.inverse();
      thread_.scale_sums(change, change);
      bias_[0] *= change;
      bias_[1] *= change;
      scale_ = needed;
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      gain_[h] *= scale_.factor();
      factor_[h] *= scale_.factor();
    }
  }

  HiddenThread& thread_;
  const Worker& worker_;
  float gain_[2] = {};
  float factor_[2] = {};
  float bias_[2] = {};
  HalfScale scale_;
};

}  // namespace nearlight::convnext::hopper
