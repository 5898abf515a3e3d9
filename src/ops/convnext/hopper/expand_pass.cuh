// Pass 2: for each tile dZ, which never leaves the multiprocessor, and from it Q = dZᵀ x̂ and db1. The tiles
// come in reverse, since pass 1 left the last ones in L2.
//
// `fast` rounds dZ to float16 twice, since samples differ in size by any factor and so do hidden channels.
// For Q each hidden channel has a scale of its own, and for dZ V each tile.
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
      multiply_by_project_weight(grad);
      if (number > 0) Worker::tell_all(worker_.signals.feed_free[kGradFeed]);
      if (number < sample_start) {
        const int sample = worker_.tile(number).sample;
        sample_start = sample * worker_.call.plan.sample_tiles - worker_.first_tile();
        thread_.load_response(sample);
        if (done == 0) wait_for_grid();
        find_factors(sample);
      }
      if (done > 0) thread_.slabs.wait(0);
      to_grad_expanded(grad, worker_.sample_tokens() - (number - sample_start) * kTileTokens);
      const bool starts_run = done % kRunTiles<Mode> == 0;
      const HalfScale tile_scale = kFast ? find_scales(grad, done) : HalfScale{};
      const Fragments<ActivationForm<Mode>> by_row(grad, factors_of(row_scales_[0], row_scales_[1]));
      const auto by_tile = kFast ? decltype(by_row)(grad, factors_of(tile_scale, tile_scale)) : by_row;

      // Q fills the wait for the panel of dZ, but after the last tile all wait for that panel.
      if (number == 0) hand_over(by_tile, tile_scale, done);
      thread_.wait_for_feed(kNormalizedFeed);
      start_product(thread_.sums, by_row, worker_.panels.feeds[kNormalizedFeed], !starts_run);
      if constexpr (!kFast) thread_.slabs.meet();
      thread_.slabs.refill(0, number - 1);
      ptx::wait_for_products<0>(thread_.sums);
      if (number > 0) {
        Worker::tell_all(worker_.signals.feed_free[kNormalizedFeed]);
        hand_over(by_tile, tile_scale, done);
      }
      if (number == 0 || (done + 1) % kRunTiles<Mode> == 0) {
        if constexpr (kFast) undo_scales();
        thread_.deposit(worker_.call.scratch.expand_weight, done >= kRunTiles<Mode>);
      }
    }
    const float bias[2] = {sum_over_lanes<1, 4>(bias_[0]), sum_over_lanes<1, 4>(bias_[1])};
    store_hidden_pair(worker_.call.scratch.expand_bias, Worker::index(), HiddenThread::channel(), bias);
    if constexpr (kFast) store_unrounded_sums(bias);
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
      ptx::multiply<__nv_bfloat16, ptx::Depth::along_rows, ptx::Depth::down_rows>(
          grad, low + (step / 4 * sizeof(Slab) / 2 + step % 4 * kStepDepth * 2) / 16,
          grad_y + step * kStepBytes / 16, step > 0);
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int step = i % 8;
      ptx::multiply<__nv_bfloat16, ptx::Depth::down_rows>(
          grad, thread_.project_weight[step / 4][step % 4],
          grad_y + ((i < 8 ? kPlaneBytes : 0) + step * kStepBytes) / 16, true);
    }
    ptx::commit_products();
    ptx::wait_for_products<0>(grad);
  }

  __device__ void to_grad_expanded(float (&grad)[32], int tokens) {
    const auto change = [&](float value, const gpu::Activation& activation, int i) {
      const int h = i / 2 % 2;
      value = gpu::expanded_gradient(value, activation, gain_[h], factor_[h]);
      bias_[h] += value;
      return value;
    };
    combine_with_gelu<false>(grad, thread_.slabs.at(0), tokens, worker_.call.problem.gelu, change);
  }

  __device__ void hand_over(const Fragments<ActivationForm<Mode>>& grad_expanded, HalfScale scale,
                            int done) const {
    if (done > 0) ptx::meet(kGradExpandedFree + thread_.slabs.warpgroup(), 2 * kWarpgroup);
#pragma unroll
    for (int plane = 0; plane < ActivationForm<Mode>::kPlanes; ++plane)
      grad_expanded.template store<kHiddenWarps>(
          plane, worker_.panels.grad_expanded_address<Mode>() + plane * kPlaneBytes);
    if (kFast && HiddenThread::index() % kWarpgroup == 0)
      worker_.signals.grad_expanded_units[thread_.slabs.warpgroup()] = scale.inverse();
    ptx::publish_operands();
    ptx::arrive(kGradExpandedFull, kHiddenAndNorm);
  }

  // db1 V, for `dwconv_bias_lost_to_rounding`. The norm role is still busy with the last tile.
  __device__ void store_unrounded_sums(const float (&bias)[2]) const {
    constexpr int kParts = kWorkerBiasParts / kSlices;
    constexpr int kRows = kSliceHidden / kParts;
    const int index = HiddenThread::index();
    float* slice_bias = worker_.signals.expand_bias;
    if (Worker::in_group() < 2) slice_bias[index / 4 * 2 + index % 2] = index % 2 == 0 ? bias[0] : bias[1];
    ptx::meet(kAmongHidden, kHiddenThreads);
    const int first = index / kChannels * kRows;
    const float* weight = worker_.call.problem.parameters.expand_weight +
                          (Worker::slice() * kSliceHidden + first) * kChannels + index % kChannels;
    const float scale = __ldg(worker_.call.problem.parameters.norm_weight + index % kChannels);
    float sum = 0;
#pragma unroll 32
    for (int k = 0; k < kRows; ++k) {
      const float centred = fmaf(__ldg(weight + k * kChannels), scale, -worker_.signals.row_means[first + k]);
      sum = fmaf(slice_bias[first + k], centred, sum);
    }
    worker_.call.scratch.unrounded_sums[block_index() * kHiddenThreads + index] = sum;
  }

  __device__ void find_factors(int sample) {
    thread_.response.find_factors<8>(worker_.call, sample, HiddenThread::channel(), factor_);
#pragma unroll
    for (int h = 0; h < 2; ++h) gain_[h] = thread_.response.gain(h);
  }

  __device__ static float2 factors_of(HalfScale first, HalfScale second) {
    return kFast ? float2{first.factor(), second.factor()} : float2{1, 1};
  }

  // Returns the scale of the warpgroup's part of the tile. The warps' peaks cross the barrier that frees the
  // slab.
  __device__ HalfScale find_scales(const float (&grad)[32], int done) {
    float peaks[2] = {};
#pragma unroll
    for (int i = 0; i < 32; ++i) peaks[i / 2 % 2] = fmaxf(peaks[i / 2 % 2], fabsf(grad[i]));
    float* warp_peaks = worker_.signals.grad_expanded_peaks[done % 2];
    const float warp_peak = peak_over_lanes(fmaxf(peaks[0], peaks[1]));
    if (fresh_lane() == 0) warp_peaks[fresh_warp() % kHiddenWarps] = warp_peak;
    const auto outgrows = [&](int h) { return HalfScale::of(peaks[h]).exponent > row_scales_[h].exponent; };
    if (__any_sync(0xffffffffU, static_cast<int>(outgrows(0) || outgrows(1))) != 0) shrink_row_scales(peaks);
    thread_.slabs.meet();
    return HalfScale::of(largest_of(reinterpret_cast<const float4*>(warp_peaks)[thread_.slabs.warpgroup()]))
        .coarse();
  }

  // A row's scale only ever shrinks, and its sums with it.
  __device__ void shrink_row_scales(float (&peaks)[2]) {
    constexpr float kHeadroom = 16;  // so that this is seldom needed
    float changes[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
#pragma unroll
      for (int distance = 1; distance < 4; distance *= 2)
        peaks[h] = fmaxf(peaks[h], __shfl_xor_sync(0xffffffffU, peaks[h], distance));
      const HalfScale old = row_scales_[h];
      row_scales_[h].exponent = max(old.exponent, HalfScale::of(peaks[h] * kHeadroom).exponent);
      changes[h] = row_scales_[h].factor() * old.inverse();
    }
    thread_.scale_sums(changes[0], changes[1]);
  }

  __device__ void undo_scales() {
    const auto* units =
        reinterpret_cast<const float4*>(worker_.call.scratch.normalized_units) + Worker::index() * 2;
    const float4 low = __ldcg(units);
    const float4 high = __ldcg(units + 1);
    const float columns[kWorkerImageWarps] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < 64; ++i) thread_.sums[i] *= columns[i / 8] * row_scales_[i / 2 % 2].inverse();
  }

  HiddenThread& thread_;
  const Worker& worker_;
  float gain_[2] = {};
  float factor_[2] = {};
  float bias_[2] = {};
  HalfScale row_scales_[2];
};

}  // namespace nearlight::convnext::hopper
