#pragma once

#include "cuda/element.cuh"
#include "cuda/ptx/approximate.cuh"
#include "cuda/reduce.cuh"

namespace nearlight::convnext::gpu {

/// The mean and variance of a token's channels, which neighbouring lanes share. The sums are about a value
/// near the mean, so that the variance does not cancel.
class TokenMoments {
 public:
  /// `sample` is the same octet of the token in each of its lanes.
  __device__ explicit TokenMoments(const cuda::Octet& sample)
      : centre_(cuda::sum_terms(0, cuda::Octet::kSize, 1, [&](int i) { return sample[i]; }) /
                cuda::Octet::kSize) {}

  __device__ void add(const cuda::Octet& values) {
#pragma unroll
    for (const float value : values.values) {
      offset_ += value - centre_;
      squares_ = fmaf(value - centre_, value - centre_, squares_);
    }
  }

  /// The whole warp calls it, after the last `add`. `lanes` is a power of two.
  __device__ void join(int lanes, int channels) {
#pragma unroll
    for (int distance = 1; distance < cuda::kWarpSize; distance *= 2) {
      if (distance >= lanes) break;
      offset_ += __shfl_xor_sync(0xffffffffU, offset_, distance);
      squares_ += __shfl_xor_sync(0xffffffffU, squares_, distance);
    }
    const float share = quick_quotient(1, static_cast<float>(channels));
    offset_ *= share;
    squares_ *= share;
  }

  [[nodiscard]] __device__ float mean() const { return centre_ + offset_; }

  /// It is finer than the difference from the rounded mean.
  [[nodiscard]] __device__ float centred(float value) const { return value - centre_ - offset_; }

  [[nodiscard]] __device__ float variance() const {
    const float variance = fmaf(-offset_, offset_, squares_);
    return variance < 0 ? 0.0F : variance;
  }

 private:
  float centre_;
  float offset_ = 0;
  float squares_ = 0;
};

}  // namespace nearlight::convnext::gpu
