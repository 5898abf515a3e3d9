// The depthwise step for one channel of NCHW images, whose planes follow each other as one long list of
// pixels. Zeros pad each row to whole strips of 14 pixels, in shared memory only. A thread takes a strip, and
// a warp 32 strips at a time, on its own. With v = du[h + 3 − i, w + 3 − j],
//   dx[h, w] = dy[h, w] + Σ Wd[i, j] · v,   dWd[i, j] = Σ x[h, w] · v.
#pragma once

#include <type_traits>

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
  float zeros[kWindow + 2];  // stand for pixels outside the image
};

inline constexpr int kFilterFloats = sizeof(StripFilter) / sizeof(float);

/// Pixels of du that a warp needs on either side of its own.
__host__ __device__ constexpr int strip_halo(int pitch) {
  return round_up(kFilterReach * pitch + kWindowMargin, 4);
}

/// A warp's shared memory: its sums, the filter, x, dy, and two places for du.
__host__ __device__ constexpr int strip_floats(int pitch) {
  return kSumFloats + kFilterFloats + 4 * kWarpPixels + 4 * strip_halo(pitch);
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

  __device__ Strip(const Call& call, unsigned pixel, const float* grad_conv)
      : call_(call), grad_conv_(grad_conv), row_(pixel), column_(call.plan.per_pitch.split(row_)) {
    unsigned sample = row_;
    row_ = call.plan.per_height.split(sample);
  }

  __device__ void add_row(const StripFilter& filter, int i, float (&sums)[8]) {
    const int down = kFilterReach - i;
    const int pitch = call_.plan.pitch;
    const bool inside = down == 0 || row_ + down < call_.problem.shape.height;
    const float* middle = inside ? grad_conv_ + down * pitch - kWindowMargin : filter.zeros;
    const float* left = column_ != 0 ? middle : filter.zeros;
    const float* right = column_ + kStripPixels != pitch ? middle : filter.zeros;
    alignas(8) float window[kWindow];
#pragma unroll
    for (int u = 0; u < kWindow; u += 2) {
      const float* from = u < kWindowMargin ? left : u < kWindow - kWindowMargin ? middle : right;
      reinterpret_cast<float2&>(window[u]) = *reinterpret_cast<const float2*>(from + u);
    }
    const Octet taps = load_octet(filter.rows[i]);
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
  const Call& call_;
  const float* grad_conv_;
  unsigned row_;
  unsigned column_;
};

/// Padded rows move in pairs of pixels, and others in fours.
template <bool Padded>
class StripWarp {
 public:
  __device__ StripWarp(const Call& call, int channel, float* memory)
      : call_(call),
        channel_(channel),
        sums_(memory),
        memory_(memory + kSumFloats + kFilterFloats),
        halo_(strip_halo(call.plan.pitch)) {}

  /// Each warp has a copy, so that none waits for another.
  __device__ void start_filter() const {
    const float* taps = call_.problem.parameters.dwconv_weight + channel_ * kFilterTaps;
    for (int tap = lane_index(); tap < kFilterTaps; tap += kWarpSize) {
      ptx::copy_async_4(ptx::shared_address(&filter().rows[tap / kFilterSize][tap % kFilterSize]), taps + tap,
                        true);
    }
    if (lane_index() < kWindow) filter().zeros[lane_index()] = 0;
  }

  __device__ void start_images(int first) const {
    const auto* x = static_cast<const float*>(call_.problem.x.data);
    const auto* grad_y = static_cast<const float*>(call_.problem.grad_y.data);
    for_each_vector(first, [&](int pixel, std::int64_t offset, bool inside) {
      start_vector(memory_ + pixel, x + offset, inside);
      start_vector(memory_ + kWarpPixels + pixel, grad_y + offset, inside);
    });
  }

  __device__ void start_grad_conv(int first, int place = 0) const {
    const float* channel = call_.scratch.grad_conv + std::int64_t{channel_} * call_.problem.shape.tokens();
    const int own = first - halo_ + pixel_of(0);
    float* to = grad_conv(place) + pixel_of(0);
    const int count = kWarpPixels + 2 * halo_ - pixel_of(0);
    const auto is_listed = [&](int pixel) { return static_cast<unsigned>(pixel) < call_.plan.strip_pixels; };
    if constexpr (Padded) {
#pragma unroll 2
      for (int i = 0; i < count; i += kWarpSize * kVector) {
        const Token token = token_of(own + i);
        start_vector(to + i, channel + token.number, token.exists && is_listed(own + i));
      }
    } else {
      const std::uint32_t address = ptx::shared_address(to);
#pragma unroll
      for (int i = 0; i < kWarpPixels + 2 * strip_halo(kWidestStripImage); i += kWarpSize * kVector)
        ptx::copy_async_16(address + i * 4, channel + own + i, is_listed(own + i), i < count);
    }
    ptx::commit_copies();
  }

  /// Takes the pixels from `first`, whose loads must have been started, and then those from `after(first)`.
  template <class After>
  __device__ void run(int first, const After& after) const {
    const int pixels = call_.plan.strip_pixels;
    float sums[kFilterSize][8] = {};
    float bias = 0;
    // Carried from turn to turn, or the compiler would work it out again for every row of the filter.
    float* own = grad_conv(0) + halo_ + own_pixel();
#pragma unroll 1
    for (int place = 0, step = kWarpPixels + 2 * halo_; first < pixels;
         first = after(first), place += step, own += step, step = -step) {
      ptx::wait_for_copies<0>();
      __syncwarp();
      Strip strip(call_, first + own_pixel(), own);
      copy_pairs(strip.x, memory_ + own_pixel());
      copy_pairs(strip.grad_x, memory_ + kWarpPixels + own_pixel());
      __syncwarp();
      if (const int next = after(first); next < pixels) {
        start_images(next);
        start_grad_conv(next, place + step);
      }
#pragma unroll
      for (int i = 0; i < kFilterSize; ++i) strip.add_row(filter(), i, sums[i]);
      bias += strip.own_sum();
      __syncwarp();
      copy_pairs(reinterpret_cast<float (&)[kStripPixels]>(*own), strip.grad_x);
      __syncwarp();
      for_each_vector(first, [&](int pixel, std::int64_t offset, bool inside) {
        if (inside) {
          *reinterpret_cast<Vector*>(static_cast<float*>(call_.problem.grad_x.data) + offset) =
              *reinterpret_cast<const Vector*>(own - own_pixel() + pixel);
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
  using Vector = std::conditional_t<Padded, float2, float4>;
  static constexpr int kVector = sizeof(Vector) / sizeof(float);

  struct Token {
    unsigned number;
    bool exists;  // false in a row's padding
  };

  __device__ static void start_vector(float* to, const float* from, bool inside) {
    if constexpr (Padded) {
      ptx::copy_async_8(ptx::shared_address(to), from, inside);
    } else {
      ptx::copy_async_16(ptx::shared_address(to), from, inside);
    }
  }

  [[nodiscard]] __device__ Token token_of(int pixel) const {
    auto row = static_cast<unsigned>(pixel);
    if constexpr (!Padded) return {row, true};
    const unsigned column = call_.plan.per_pitch.split(row);
    const auto width = static_cast<unsigned>(call_.problem.shape.width);
    return {row * width + column, column < width};
  }

  __device__ static int own_pixel() { return lane_index() * kStripPixels; }

  __device__ static int pixel_of(int vector) { return (vector * kWarpSize + lane_index()) * kVector; }

  [[nodiscard]] __device__ StripFilter& filter() const {
    return *reinterpret_cast<StripFilter*>(memory_ - kFilterFloats);
  }

  // `place` counts floats from the first of the two.
  [[nodiscard]] __device__ float* grad_conv(int place) const { return memory_ + 2 * kWarpPixels + place; }

  // visit(pixel among the warp's, offset in an image, inside) for the thread's vectors.
  template <class Visitor>
  __device__ void for_each_vector(int first, const Visitor& visit) const {
    const Shape& shape = call_.problem.shape;
    const auto plane = static_cast<unsigned>(shape.sample_tokens());
#pragma unroll
    for (int i = 0; i < ceil_div(kWarpPixels, kWarpSize * kVector); ++i) {
      const Token token = token_of(first + pixel_of(i));
      const auto sample = call_.plan.per_plane.quotient(token.number);
      if ((i + 1) * kWarpSize * kVector <= kWarpPixels || pixel_of(i) < kWarpPixels)
        visit(pixel_of(i), std::int64_t{sample * (kChannels - 1) + channel_} * plane + token.number,
              token.exists && sample < shape.batch);
    }
  }

  const Call& call_;
  int channel_;
  float* sums_;  // [filter row][lane]: lane l has column l % 8 of eight lanes. The last row is the bias.
  float* memory_;
  int halo_;
};

}  // namespace nearlight::convnext::hopper
