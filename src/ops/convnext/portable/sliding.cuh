// What the sliding depthwise kernels share. A warp slides down a strip of 32 channels, with a lane's taps and
// six unfinished rows in registers. A row of 13 values then feeds 343 multiply-adds, and no warp waits for
// another.
#pragma once

#include <type_traits>

#include "cuda/element.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/ptx/warpgroup.cuh"
#include "cuda/reduce.cuh"
#include "ops/convnext/portable/element_types.cuh"
#include "ops/convnext/sliding_plan.hpp"

namespace nearlight::convnext::gpu {

using StripRow = float[kStripWidth];
using Window = float[kWindowWidth];
using Taps = float[kFilterSize][kFilterSize];

/// With it the compiler keeps a warp's counters and addresses in uniform registers.
__device__ inline int uniform_warp_index() { return __shfl_sync(0xffffffffU, cuda::warp_index(), 0); }

/// Which of the warp's channels a lane has. ldmatrix hands them out so.
__device__ inline int lane_channel() { return cuda::lane_index() % 4 * 8 + cuda::lane_index() / 4; }

/// A row of a warp's channels in shared memory.
template <class T, int Pixels>
struct alignas(16) StagedRow {
  T values[staged_pixels(Pixels, sizeof(T))][kStripChannels];

  __device__ void read(float (&to)[Pixels]) const {
    if constexpr (cuda::kIsFloat<T>) {
#pragma unroll
      for (int i = 0; i < Pixels; ++i) to[i] = values[i][lane_channel()];
    } else {
      const int lane = cuda::lane_index();
      const std::uint32_t from = ptx::shared_address(&values[lane / 8 * 2 + lane % 2][lane % 8 / 2 * 8]);
#pragma unroll
      for (int first = 0; first < Pixels; first += 8) {
        std::uint32_t pairs[4];
        ptx::load_matrices_transposed(pairs, from + first * sizeof(values[0]));
#pragma unroll
        for (int i = first; i < min(first + 8, Pixels); ++i) {
          const float2 pair = cuda::unpack_pair<T>(pairs[i % 8 / 2]);
          to[i] = i % 2 == 0 ? pair.x : pair.y;
        }
      }
    }
  }
};

/// Where a lane's pieces of 16 bytes of such rows lie in an NHWC image. The warp moves a row in a few passes.
/// With a mask, each pixel's token is looked up.
template <class T, int Pixels, bool Masked>
class RowPieces {
 public:
  static constexpr int kValues = 16 / sizeof(T);
  static constexpr int kLanesPerPixel = kStripChannels / kValues;
  static constexpr int kPassPixels = cuda::kWarpSize / kLanesPerPixel;
  static constexpr int kPasses = ceil_div(Pixels, kPassPixels);

  struct Piece {
    unsigned index;
    bool exists;
  };

  __device__ RowPieces(const Shape& shape, int sample, int left, int first_channel) : shape_(shape) {
    const int channel = first_channel + cuda::lane_index() % kLanesPerPixel * kValues;
    const int column = left + pixel(0);
    first_ = static_cast<unsigned>(sample * shape.sample_tokens() + (Masked ? 0 : column)) * per_pixel() +
             static_cast<unsigned>(channel) / kValues;
    if constexpr (Masked) first_pixel_ = sample * shape.filter.mask.height * width() + column;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const bool exists = channel < shape.channels && pixel(pass) < Pixels &&
                          static_cast<unsigned>(left + pixel(pass)) < static_cast<unsigned>(width());
      existing_ |= exists ? 1U << pass : 0U;
    }
    // Or the compiler would work them out again for every row.
    ptx::pin(first_);
    ptx::pin(existing_);
  }

  __device__ static int pixel(int pass) { return pass * kPassPixels + cuda::lane_index() / kLanesPerPixel; }

  [[nodiscard]] __device__ Piece at(int row, int pass) const {
    const bool in_picture = (existing_ & 1U << pass) != 0;
    const unsigned offset = static_cast<unsigned>(row) * width() + pass * kPassPixels;
    if constexpr (!Masked) return {first_ + offset * per_pixel(), in_picture};
    const unsigned token = in_picture ? __ldg(shape_.filter.mask.values + (first_pixel_ + offset)) : ~0U;
    return {first_ + token * per_pixel(), token < static_cast<unsigned>(shape_.sample_tokens())};
  }

  /// Starts loading a row. Hidden pixels, and pixels and channels beyond the image, read as zero.
  __device__ void start(StagedRow<T, Pixels>& to, const void* image, int row) const {
    constexpr int kStaged = staged_pixels(Pixels, sizeof(T));
    Piece pieces[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) pieces[pass] = at(row, pass);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      ptx::copy_async_16(ptx::shared_address(to.values[pass * kPassPixels]) + 16 * cuda::lane_index(),
                         static_cast<const uint4*>(image) + pieces[pass].index, pieces[pass].exists,
                         (pass + 1) * kPassPixels <= kStaged || pixel(pass) < kStaged);
    }
  }

 private:
  [[nodiscard]] __device__ int width() const { return Masked ? shape_.filter.mask.width : shape_.width; }

  [[nodiscard]] __device__ unsigned per_pixel() const {
    return static_cast<unsigned>(shape_.channels) / kValues;
  }

  const Shape& shape_;
  unsigned first_;
  unsigned first_pixel_ = 0;  // in the mask
  unsigned existing_ = 0;
};

/// Calls `visit` with a value of the branch's element type, one of x's, and whether there is a mask.
template <class Problem, class Visitor>
void with_strip_types(const Problem& problem, const Visitor& visit) {
  with_branch_and_residual(problem, [&](auto branch, auto residual) {
    if (problem.shape.filter.mask.given()) {
      visit(branch, residual, std::true_type{});
    } else {
      visit(branch, residual, std::false_type{});
    }
  });
}

/// Calls start(stage, row) some rows before `next` returns that stage.
template <class Stage, class Start>
class RowStream {
 public:
  /// The warp's earlier copies have landed when it returns.
  __device__ RowStream(Stage (&ring)[kRowsInFlight], int first_row, const Start& start)
      : ring_(ring), start_(start) {
    __syncwarp();
#pragma unroll 1
    for (int row = first_row; row < first_row + kAhead; ++row) fetch(row);
    ptx::wait_for_copies<kAhead>();
    __syncwarp();
  }

  [[nodiscard]] __device__ const Stage& next(int row) const {
    ptx::wait_for_copies<kAhead - 1>();
    __syncwarp();
    fetch(row + kAhead);
    return ring_[row & kAhead];
  }

 private:
  static constexpr int kAhead = kRowsInFlight - 1;

  __device__ void fetch(int row) const {
    start_(ring_[row & kAhead], row);
    ptx::commit_copies();
  }

  Stage (&ring_)[kRowsInFlight];
  Start start_;
};

/// Loads the filters through `staging`, since lanes could not load them side by side.
__device__ inline void load_taps(Taps& taps, float* staging, const float* weight, int first_channel,
                                 int channels) {
  constexpr int kCount = kStripChannels * kFilterTaps;
  const int count = (channels - first_channel) * kFilterTaps;
  const float* from = weight + first_channel * kFilterTaps;
  if (reinterpret_cast<std::uintptr_t>(weight) % 16 == 0) {
#pragma unroll
    for (int first = 0; first < kCount; first += 4 * cuda::kWarpSize) {
      const int i = first + 4 * cuda::lane_index();
      ptx::copy_async_16(ptx::shared_address(staging + i), from + i, i < count, i < kCount);
    }
  } else {
#pragma unroll 1
    for (int i = cuda::lane_index(); i < kCount; i += cuda::kWarpSize)
      ptx::copy_async_4(ptx::shared_address(staging + i), from + i, i < count);
  }
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kFilterTaps; ++i)
    taps[i / kFilterSize][i % kFilterSize] = staging[lane_channel() * kFilterTaps + i];
  __syncwarp();
}

/// Convolves a strip. window_of(stage) is the input's row in a stage of `rows`, and use(stage, row, values)
/// takes a result, with the stage of the row three below it.
template <class Stream, class WindowOf, class Use>
__device__ void convolve_strip(int height, const Strips::Strip& strip, const Taps& taps, float bias,
                               const Stream& rows, const WindowOf& window_of, const Use& use) {
  constexpr int kLast = kFilterSize - 1;
  // The rows move up for free, through a multiply-add's destination.
  StripRow sums[kFilterSize];
#pragma unroll
  for (int i = 0; i < kFilterSize * kStripWidth; ++i) sums[i / kStripWidth][i % kStripWidth] = bias;
  int y = strip.first_input_row();
#pragma unroll 1
  for (const int end = strip.end_input_row(height); y < end; ++y) {
    const auto& stage = rows.next(y);
    Window window;
    window_of(stage).read(window);
#pragma unroll
    for (int i = 0; i < kFilterSize * kStripWidth; ++i)
      sums[i / kStripWidth][i % kStripWidth] =
          i < kLast * kStripWidth ? sums[i / kStripWidth + 1][i % kStripWidth] : bias;
    // In this order neighbouring multiply-adds share an operand, which spares the register file's ports.
#pragma unroll
    for (int w = 0; w < kWindowWidth; ++w) {
#pragma unroll
      for (int s = max(w - kLast, 0); s <= min(w, kLast); ++s) {
#pragma unroll
        for (int r = 0; r <= kLast; ++r) sums[r][s] = fmaf(taps[kLast - r][w - s], window[w], sums[r][s]);
      }
    }
    if (y - kFilterReach >= strip.top) use(stage, y - kFilterReach, sums[0]);
  }
#pragma unroll 1
  for (; y < strip.bottom + kFilterReach; ++y) {
    const auto& stage = rows.next(y);
    if (y - kFilterReach >= strip.top) use(stage, y - kFilterReach, sums[1]);
#pragma unroll
    for (int i = kStripWidth; i < kFilterReach * kStripWidth; ++i)
      sums[i / kStripWidth][i % kStripWidth] = sums[i / kStripWidth + 1][i % kStripWidth];
  }
}

}  // namespace nearlight::convnext::gpu
