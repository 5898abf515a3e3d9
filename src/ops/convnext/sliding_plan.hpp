// How the sliding depthwise kernels share out NHWC images. All of it is host arithmetic.
#pragma once

#include <algorithm>
#include <cstddef>

#include "ops/convnext/problem.hpp"

namespace nearlight::convnext {

inline constexpr int kStripWidth = 7;
inline constexpr int kStripChannels = 32;  // one a lane
inline constexpr int kWindowWidth = kStripWidth + kFilterSize - 1;
inline constexpr int kRowsInFlight = 4;
inline constexpr int kResidentStripWarps = 16;  // at 128 registers
inline constexpr int kStripGradientWarps = 8;

/// A warp reads 16-bit rows eight pixels at a time.
NEARLIGHT_HOST_DEVICE constexpr int staged_pixels(int pixels, std::size_t element_bytes) {
  return element_bytes == 2 ? round_up(pixels, 8) : pixels;
}

/// The kernels count an image's pieces of 16 bytes in 32 bits.
inline bool suits_strips(const Shape& shape) {
  return shape.filter.rows.is_standard() && shape.filter.columns.is_standard() &&
         std::int64_t{shape.tokens()} * shape.channels <= std::int64_t{1} << 34U;
}

/// A strip is seven columns of a band of rows of one sample.
struct Strips {
  int across = 0;
  int bands = 0;
  int rows = 0;
  int height = 0;  // of the pictures

  struct Strip {
    int sample;
    int left;
    int top;
    int bottom;  // the first row below it

    [[nodiscard]] NEARLIGHT_HOST_DEVICE int first_input_row() const {
      return top > kFilterReach ? top - kFilterReach : 0;
    }
    [[nodiscard]] NEARLIGHT_HOST_DEVICE int end_input_row(int height) const {
      return bottom + kFilterReach < height ? bottom + kFilterReach : height;
    }
  };

  /// Tall ones, unless that leaves some of `places` without work. Each also reads six rows of its neighbours.
  static Strips among(const Shape& shape, int places) {
    const int across = ceil_div(shape.pixel_columns(), kStripWidth);
    const int height = shape.pixel_rows();
    const auto cost = [&](const Strips& strips) {
      return static_cast<std::int64_t>(ceil_div(strips.count(shape), places)) *
             (std::min(strips.rows + kFilterSize - 1, height) + 2);
    };
    Strips best{across, 1, height, height};
    for (int rows = std::min(height / 2, 1 << 19); rows > 0; rows /= 2) {
      const Strips strips{across, ceil_div(height, rows + 1), rows + 1, height};
      if (cost(strips) < cost(best)) best = strips;
    }
    return best;
  }

  [[nodiscard]] NEARLIGHT_HOST_DEVICE int count(const Shape& shape) const {
    return shape.batch * bands * across;
  }

  [[nodiscard]] NEARLIGHT_HOST_DEVICE Strip at(int index) const {
    const int top = index / across % bands * rows;
    return {index / across / bands, index % across * kStripWidth, top,
            top + rows < height ? top + rows : height};
  }
};

NEARLIGHT_HOST_DEVICE inline int strip_warps(const Shape& shape) {
  return ceil_div(shape.channels, kStripChannels);
}

/// The forward pass. A block takes one strip of all channels if it can, and then normalises them too.
struct SlidingNorm {
  /// Seven finished rows in float32, padded so that neighbouring pixels and warps lie in different banks.
  static constexpr int kKeptPixelFloats = kStripChannels + 4;
  static constexpr int kKeptFloats = kFilterSize * kStripWidth * kKeptPixelFloats;

  Strips strips{};
  int warps = 0;    // 0 where these kernels are not used
  int workers = 0;  // the blocks that have the same channels
  std::size_t shared_bytes = 0;
  std::size_t most_shared_bytes = 0;

  static SlidingNorm plan(const ForwardProblem& problem, const DeviceProperties& device) {
    if (!suits_strips(problem.shape) || problem.x.layout != Layout::nhwc) return {};
    const std::size_t element_bytes = size_of(problem.x.dtype);
    const std::size_t warp_bytes = sizeof(float) * kKeptFloats +
                                   element_bytes * kRowsInFlight * kStripChannels *
                                       static_cast<std::size_t>(staged_pixels(kWindowWidth, element_bytes));
    const int most_warps =
        std::min(kResidentStripWarps, static_cast<int>(device.shared_bytes_per_block / warp_bytes));
    const int all_warps = strip_warps(problem.shape);
    const int warps = all_warps <= most_warps ? all_warps : 4;
    const int places =
        std::max(device.multiprocessors * (most_warps / warps) / ceil_div(all_warps, warps), 1);
    const Strips strips = Strips::among(problem.shape, places);
    const int count = strips.count(problem.shape);
    return {strips, warps, ceil_div(count, ceil_div(count, places)),
            warp_bytes * static_cast<std::size_t>(warps), device.shared_bytes_per_block};
  }

  [[nodiscard]] NEARLIGHT_HOST_DEVICE int blocks_per_strip(const Shape& shape) const {
    return ceil_div(strip_warps(shape), warps);
  }

  [[nodiscard]] NEARLIGHT_HOST_DEVICE bool normalises(const ForwardProblem& problem) const {
    return warps == strip_warps(problem.shape) && problem.norm == Norm::layer;
  }
};

/// The backward pass. A block keeps 32 channels, and each of its warps walks over strips of its own.
struct SlidingGradient {
  Strips strips{};
  int workers = 0;  // the blocks that have the same channels; 0 where this kernel is not used

  /// The warps of a block that compute dx, and as many dWd.
  NEARLIGHT_HOST_DEVICE static int warps_per_role(const BackwardProblem& problem) {
    return problem.wants_all() ? kStripGradientWarps / 2 : kStripGradientWarps;
  }

  static SlidingGradient plan(const BackwardProblem& problem, const DeviceProperties& device) {
    const auto is_nhwc = [](const Image& image) { return image.layout == Layout::nhwc; };
    if (!suits_strips(problem.shape) || !is_nhwc(problem.x) || !is_nhwc(problem.grad_y) ||
        !is_nhwc(problem.grad_x))
      return {};
    const int warps = warps_per_role(problem);
    const int most = std::max(
        kResidentStripWarps / kStripGradientWarps * device.multiprocessors / strip_warps(problem.shape), 1);
    const Strips strips = Strips::among(problem.shape, most * warps);
    const int count = strips.count(problem.shape);
    return {strips, ceil_div(count, ceil_div(count, most * warps) * warps)};
  }
};

}  // namespace nearlight::convnext
