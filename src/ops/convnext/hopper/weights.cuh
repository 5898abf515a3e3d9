// The norm role brings the block's slice of W1 into shared memory.
#pragma once

#include "ops/convnext/hopper/worker.cuh"

namespace nearlight::convnext::hopper {

/// Its rows are in the order of dZ's: of 16, row 8h + g is hidden channel 2g + h. It returns what a 1 in the
/// panel stands for.
template <Precision Mode>
__device__ float stage_expand_weight(const Worker& worker) {
  constexpr bool kScales = Mode == Precision::fast;
  constexpr int kPatchRows = kWarpgroup / 16 * 8;
  constexpr int kSpareBits = 16;  // the low plane keeps that many more than the product needs
  const float* slice =
      worker.call.problem.parameters.expand_weight + Worker::slice() * kSliceHidden * kChannels;
  // The first try suits weights of any ordinary size.
  for (HalfScale scale{.exponent = 127 + 4};;) {
    float peak = 0;
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      Patch patches[kPanelRows / kPatchRows];
      const int row = Patch::first_row<kWarpgroup>();
      const float* first =
          slice + (row / 16 * 16 + row / 8 % 2) * kChannels + half * kPanelColumns + Patch::first_column();
#pragma unroll
      for (int i = 0; i < 2; ++i) patches[i].load_rows(first + i * kPatchRows * kChannels, 2 * kChannels);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float factor = kScales ? scale.factor() : 1.0F;
#pragma unroll
        for (float4& v : patches[i].vectors) {
          peak = fmaxf(peak, largest_magnitude(v));
          v = {v.x * factor, v.y * factor, v.z * factor, v.w * factor};
        }
        patches[i].template store<ExpandWeightForm<Mode>>(
            reinterpret_cast<std::byte*>(&worker.panels.expand_weight[half]), row + i * kPatchRows);
      }
    }
    ptx::publish_operands();
    if constexpr (!kScales) return 1;
    const HalfScale needed = HalfScale::over(peak, worker.signals.weight_peaks, kAmongNorm);
    if (needed.exponent <= scale.exponent && needed.exponent >= scale.exponent - kSpareBits)
      return scale.inverse();
    scale = needed;
  }
}

}  // namespace nearlight::convnext::hopper
