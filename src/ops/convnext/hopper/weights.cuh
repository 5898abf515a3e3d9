// The norm role brings the block's slice of V into shared memory: W1·wl less each row's mean. LayerNorm's
// step would remove that mean, but not its rounding errors.
#pragma once

#include "ops/convnext/hopper/worker.cuh"

namespace nearlight::convnext::hopper {

/// The scale for the largest magnitude that any thread of the norm role has.
__device__ inline HalfScale scale_over_role(const Worker& worker, float peak) {
  constexpr int kWarps = kWarpgroup / kWarpSize;
  peak = peak_over_lanes(peak);
  if (fresh_lane() == 0) worker.signals.weight_peaks[fresh_warp() % kWarps] = peak;
  ptx::meet(kAmongNorm, kWarpgroup);
  peak = peak_over_lanes(worker.signals.weight_peaks[fresh_lane() % kWarps]);
  ptx::meet(kAmongNorm, kWarpgroup);
  return HalfScale::of(peak);
}

/// Its rows are in the order of dZ's: of 16, row 8h + g is hidden channel 2g + h. It returns what a 1 in the
/// panel stands for.
template <Precision Mode>
__device__ float stage_expand_weight(const Worker& worker) {
  constexpr bool kScales = Mode == Precision::fast;
  constexpr int kPatchRows = kWarpgroup / 16 * 8;
  constexpr int kSpareBits = 16;  // the low plane keeps that many more than the product needs
  const ParameterPointers<const float>& parameters = worker.call.problem.parameters;
  const float* slice = parameters.expand_weight + Worker::slice() * kSliceHidden * kChannels;
  const Octet norm_weight = load_norm_weight(parameters.norm_weight);
  // The first try suits weights of any ordinary size.
  for (HalfScale scale{.exponent = 127 + 4};;) {
    float peak = 0;
#pragma unroll 1
    for (int first_row = 0; first_row < kPanelRows; first_row += kPatchRows) {
      const int row = first_row + Patch::first_row();
      const int hidden = row / 16 * 16 + row / 8 % 2;
      Patch halves[2];
#pragma unroll
      for (int half = 0; half < 2; ++half)
        halves[half].load_rows(slice + hidden * kChannels + half * kPanelColumns + Patch::first_column(),
                               2 * kChannels);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float mean = centre_row(halves[0].vectors[i], halves[1].vectors[i], norm_weight);
        if (kScales && Patch::first_column() == 0) worker.signals.row_means[hidden + 2 * i] = mean;
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        peak = fmaxf(peak, halves[half].largest_magnitude());
        if constexpr (kScales) halves[half].scale(scale.factor());
        halves[half].template store<ExpandWeightForm<Mode>>(worker.panels.expand_weight[half], row);
      }
    }
    ptx::publish_operands();
    if constexpr (!kScales) return 1;
    const HalfScale needed = scale_over_role(worker, peak);
    if (needed.exponent <= scale.exponent && needed.exponent >= scale.exponent - kSpareBits)
      return scale.inverse();
    scale = needed;
  }
}

}  // namespace nearlight::convnext::hopper
