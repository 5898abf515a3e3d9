// The checked arguments of the two passes, and how their pixels are shared out.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/host_device.hpp"
#include "core/small_divisor.hpp"
#include "nearlight/device.hpp"
#include "nearlight/dtype.hpp"

namespace nearlight::channel_norm {

inline constexpr int kChannelMultiple = 8;
inline constexpr int kLeftOut = -1;

struct Image {
  std::uint32_t pixels = 0;
  int channels = 0;
  SmallDivisor height{};
  SmallDivisor width{};
  SmallDivisor patch{};
  std::uint32_t patch_rows = 0;
  std::uint32_t patch_columns = 0;

  /// A pixel's number in the order of the patches, or `kLeftOut`.
  [[nodiscard]] NEARLIGHT_HOST_DEVICE int token_of(std::uint32_t pixel) const {
    std::uint32_t sample = pixel;
    std::uint32_t column = width.split(sample);
    std::uint32_t row = height.split(sample);
    const std::uint32_t down = patch.split(row);
    const std::uint32_t across = patch.split(column);
    const std::uint32_t number = (((sample * patch_rows) + row) * patch_columns) + column;
    const bool is_inside = pixel < pixels && row < patch_rows && column < patch_columns;
    return is_inside ? static_cast<int>((((number * patch.value) + down) * patch.value) + across) : kLeftOut;
  }
};

/// Rows of `Image::channels` numbers.
struct Rows {
  void* data = nullptr;
  DType dtype = DType::f32;
};

struct Forward {
  Image image{};
  Rows x{};
  Rows weight{};  // one row, or none
  Rows bias{};
  float eps = 0;
  Rows y{};
  float* mean = nullptr;
  float* rstd = nullptr;
};

/// The gradients of the weight, the bias and the shift.
inline constexpr int kSums = 3;

struct Backward {
  Image image{};
  Rows grad_y{};
  Rows saved{};
  const float* mean = nullptr;
  const float* rstd = nullptr;
  Rows weight{};
  Rows grad_x{};
  float* sums[kSums]{};           // the last may be null
  float* partial_sums = nullptr;  // [kSums, workers, C]
};

/// Each of a pass's workers takes every `workers`-th step of `pixels_per_step` pixels.
struct Plan {
  static constexpr int kThreads = 256;
  static constexpr int kPixelsPerThread = 4;  // whose loads are in flight together
  static constexpr int kFewestLanes = 4;
  static constexpr int kResidentBlocks = 2;  // that a multiprocessor's registers hold
  static constexpr int kCpuWorkers = 64;     // whatever the threads, so that sums do not depend on them

  int lanes = 0;   // threads that share a pixel, with eight channels each
  int slices = 0;  // blocks that share a pixel
  int pixels_per_step = 0;
  int workers = 0;

  static Plan of(const Image& image, int most_workers) {
    const int octets = image.channels / kChannelMultiple;
    const int lanes =
        std::clamp(static_cast<int>(std::bit_ceil(static_cast<unsigned>(octets))), kFewestLanes, kThreads);
    const int pixels_per_step = kThreads / lanes * kPixelsPerThread;
    const auto steps = static_cast<int>(ceil_div(image.pixels, pixels_per_step));
    return {lanes, ceil_div(octets, lanes), pixels_per_step, std::clamp(steps, 1, most_workers)};
  }
};

namespace cpu {
void run(const Forward& problem, const Plan& plan);
void run(const Backward& problem, const Plan& plan);
}  // namespace cpu

namespace gpu {
void run(const Forward& problem, const Plan& plan, StreamView stream);
void run(const Backward& problem, const Plan& plan, StreamView stream);
}  // namespace gpu

}  // namespace nearlight::channel_norm
