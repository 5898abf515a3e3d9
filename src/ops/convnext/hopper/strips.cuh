// The depthwise step for one channel of NCHW images, whose planes follow each other as one long list of
// pixels. A thread takes a strip of 14 pixels of a row, and a warp 32 strips at a time, on its own:
//   dx[h, w] = dy[h, w] + Σ Wd[i, j] · du[h + 3 − i, w + 3 − j],   dWd[i, j] = Σ x[h, w] · du[h + 3 − i, w +
//   3 − j]
#pragma once

#include "cuda/element.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/reduce.cuh"
#include "ops/convnext/hopper/steps.hpp"

namespace nearlight::convnext::hopper {

using namespace nearlight::cuda;

inline constexpr int kWarpPixels = kWarpSize * kStripPixels;
inline constexpr int kSumFloats = (kFilterSize + 1) * kWarpSize;
inline constexpr int kWindowMargin = 4;  // the filter's reach, in whole pairs
inline constexpr int kWindow = kStripPixels + 2 * kWindowMargin;

struct alignas(16) StripFilter {
  float rows[kFilterSize][8];
  float zeros[kWindow + 2];  // stands for a row outside the image
};

/// Pixels of du that a warp needs on either side of its own.
__host__ __device__ constexpr int strip_halo(int width) {
  return round_up(kFilterReach * width + kWindowMargin, 4);
}

/// A warp's shared memory: its sums, x, dy, and two places for du.
__host__ __device__ constexpr int strip_floats(int width) {
  return kSumFloats + 4 * kWarpPixels + 4 * strip_halo(width);
}

template <int Count>
__device__ void copy_pairs(float (&to)[Count], const float* from) {
#pragma unroll
  for (int i = 0; i < Count / 2; ++i)
    reinterpret_cast<float2*>(to)[i] = reinterpret_cast<const float2*>(from)[i];
}

class Strip {
 public:
  alignas(8) float x[kStripPixels];
  alignas(8) float grad_x[kStripPixels];

  __device__ Strip(const Call& call, unsigned token, const float* grad_conv)
      : shape_(call.problem.shape),
        grad_conv_(grad_conv),
        row_(call.plan.per_plane.split(token)),
        column_(call.plan.per_row.split(row_)) {}

  __device__ void add_row(const StripFilter& filter, int i, float (&sums)[8]) {
    const int down = kFilterReach - i;
    alignas(8) float window[kWindow];
    copy_pairs(window,
               row_ + down < shape_.height ? grad_conv_ + down * shape_.width - kWindowMargin : filter.zeros);
    const Octet taps = load_octet(filter.rows[i]);
#pragma unroll
    for (int u = 1; u < kWindowMargin; ++u) {
      window[u] = column_ != 0 ? window[u] : 0.0F;
      window[kWindow - 1 - u] = column_ + kStripPixels != shape_.width ? window[kWindow - 1 - u] : 0.0F;
    }
    // Neighbouring instructions share an operand, or the registers' banks cannot keep up.
#pragma unroll
    for (int u = 1; u < kWindow - 1; ++u) {
#pragma unroll
      for (int j = 0; j < kFilterSize; ++j) {
        const int s = u - kWindowMargin - kFilterReach + j;
        if (s < 0 || s >= kStripPixels) continue;
        grad_x[s] = fmaf(window[u], taps[j], grad_x[s]);
        sums[j] = fmaf(window[u], x[s], sums[j]);
      }
    }
  }

  [[nodiscard]] __device__ float own_sum() const {
    alignas(8) float own[kStripPixels];
    copy_pairs(own, grad_conv_);
    float sum = 0;
#pragma unroll
    for (const float value : own) sum += value;
    return sum;
  }

 private:
  const Shape& shape_;
  const float* grad_conv_;
  unsigned row_;
  unsigned column_;
};

class StripWarp {
 public:
  __device__ StripWarp(const Call& call, int channel, float* memory)
      : call_(call),
        channel_(channel),
        sums_(memory),
        memory_(memory + kSumFloats),
        halo_(strip_halo(call.problem.shape.width)) {}

  __device__ void start_images(int first) const {
    const auto* x = static_cast<const float*>(call_.problem.x.data);
    const auto* grad_y = static_cast<const float*>(call_.problem.grad_y.data);
    for_each_vector(first, [&](int pixel, std::int64_t offset, bool inside) {
      ptx::copy_async_16(ptx::shared_address(memory_ + pixel), x + offset, inside);
      ptx::copy_async_16(ptx::shared_address(memory_ + kWarpPixels + pixel), grad_y + offset, inside);
    });
  }

  __device__ void start_grad_conv(int first, int place) const {
    const int pixels = call_.problem.shape.tokens();
    const int own = first - halo_ + pixel_of(0);
    const float* from = call_.scratch.grad_conv + std::int64_t{channel_} * pixels + own;
    const std::uint32_t to = ptx::shared_address(grad_conv(place) + pixel_of(0));
    const int count = kWarpPixels + 2 * halo_ - pixel_of(0);
#pragma unroll
    for (int i = 0; i < kWarpPixels + 2 * strip_halo(kWidestStripImage); i += kWarpSize * 4)
      ptx::copy_async_16(to + i * 4, from + i, static_cast<unsigned>(own + i) < pixels, i < count);
    ptx::commit_copies();
  }

  /// Takes the pixels from `first`, whose loads must have been started, and then those from `after(first)`.
  template <class After>
  __device__ void run(int first, const After& after, const StripFilter& filter) const {
    const int pixels = call_.problem.shape.tokens();
    float sums[kFilterSize][8] = {};
    float bias = 0;
#pragma unroll 1
    for (int place = 0; first < pixels; first = after(first), place ^= 1) {
      ptx::wait_for_copies<0>();
      __syncwarp();
      float* stage = grad_conv(place);
      Strip strip(call_, first + own_pixel(), stage + halo_ + own_pixel());
      copy_pairs(strip.x, memory_ + own_pixel());
      copy_pairs(strip.grad_x, memory_ + kWarpPixels + own_pixel());
      __syncwarp();
      if (const int next = after(first); next < pixels) {
        start_images(next);
        start_grad_conv(next, place ^ 1);
      }
#pragma unroll
      for (int i = 0; i < kFilterSize; ++i) strip.add_row(filter, i, sums[i]);
      bias += strip.own_sum();
      __syncwarp();
      copy_pairs(reinterpret_cast<float (&)[kStripPixels]>(stage[own_pixel()]), strip.grad_x);
      __syncwarp();
      for_each_vector(first, [&](int pixel, std::int64_t offset, bool inside) {
        if (inside) {
          *reinterpret_cast<float4*>(static_cast<float*>(call_.problem.grad_x.data) + offset) =
              *reinterpret_cast<const float4*>(stage + pixel);
        }
      });
    }
#pragma unroll
    for (int i = 0; i < kFilterSize; ++i) sums_[i * kWarpSize + lane_index()] = scatter_sums<1>(sums[i]);
    sums_[kFilterSize * kWarpSize + lane_index()] = sum_over_lanes<1, 8>(bias);
  }

  /// Once `run` has ended: a tap's sum over the strips of the warp that had `memory`, or after the taps the
  /// bias's.
  __device__ static float sum_of(const float* memory, int index) {
    const float* first = memory + index / kFilterSize * kWarpSize + index % kFilterSize;
    return (first[0] + first[8]) + (first[16] + first[24]);
  }

 private:
  __device__ static int own_pixel() { return lane_index() * kStripPixels; }

  __device__ static int pixel_of(int vector) { return (vector * kWarpSize + lane_index()) * 4; }

  [[nodiscard]] __device__ float* grad_conv(int place) const {
    return memory_ + 2 * kWarpPixels + place * (kWarpPixels + 2 * halo_);
  }

  // visit(pixel among the warp's, offset in an image, inside) for the thread's 16-byte vectors.
  template <class Visitor>
  __device__ void for_each_vector(int first, const Visitor& visit) const {
    const Shape& shape = call_.problem.shape;
    const auto plane = static_cast<unsigned>(shape.sample_tokens());
#pragma unroll
    for (int i = 0; i < ceil_div(kWarpPixels, kWarpSize * 4); ++i) {
      const auto token = static_cast<unsigned>(first + pixel_of(i));
      const auto sample = call_.plan.per_plane.quotient(token);
      if ((i + 1) * kWarpSize * 4 <= kWarpPixels || pixel_of(i) < kWarpPixels)
        visit(pixel_of(i), (std::int64_t{sample} * (kChannels - 1) + channel_) * plane + token,
              sample < shape.batch);
    }
  }

  const Call& call_;
  int channel_;
  float* sums_;  // [filter row][lane]: lane l has column l % 8 of eight lanes. The last row is the bias.
  float* memory_;
  int halo_;
};

}  // namespace nearlight::convnext::hopper
