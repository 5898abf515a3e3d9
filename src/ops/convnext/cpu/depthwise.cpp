// Images are taken in patches of eight channels, copied so that a pixel is one vector whatever the layout.
// With d the patch of du and its halo, dx[h,w] and x[h,w]'s share of dWd use one window:
//   dx[h,w] += Σ Wd[6−i,6−j] · d[h+i,w+j]        dWd[6−i,6−j] += x[h,w] · d[h+i,w+j]
// The forward pass is the first of these with x for d, u for dx, and the filter as it is.
#include "ops/convnext/cpu/depthwise.hpp"

#include <cstring>

#include "ops/convnext/cpu/image.hpp"
#include "ops/convnext/cpu/simd.hpp"

namespace nearlight::convnext::cpu {
namespace {

constexpr int kLanes = 8;
constexpr int kPatchRows = 16;
constexpr int kPatchColumns = 56;
constexpr int kStrip = 7;  // pixels of dx in flight, to hide the latency of a multiply-add
constexpr int kHalo = 2 * kFilterReach;

// The workspace promises no more than 16 bytes of alignment.
using Pixel [[gnu::vector_size(kLanes * sizeof(float)), gnu::aligned(4), gnu::may_alias]] = float;

struct Tile {
  Pixel padded[kPatchRows + kHalo][kPatchColumns + kHalo];
  Pixel x[kPatchRows][kPatchColumns];
  Pixel result[kPatchRows][kPatchColumns];
  Pixel filter[kFilterTaps];
};
static_assert(sizeof(Tile) <= kDepthwiseTileFloats * sizeof(float) && kPatchColumns % kStrip == 0);

struct Patch {
  std::int64_t sample;
  Range rows;
  Range columns;
  std::int64_t channel;
};

NEARLIGHT_INLINE void load_row(const StridedImage& image, const float* from, std::int64_t count, Pixel* to) {
  if (image.channel_stride == 1) {
    for (std::int64_t w = 0; w < count; ++w)
      std::memcpy(&to[w], from + w * image.token_stride, sizeof(Pixel));
    return;
  }
  const std::int64_t plane = image.channel_stride;
  for (std::int64_t w = 0; w < count; ++w) {
    const float* at = from + w;
    to[w] = Pixel{at[0],         at[plane],     at[2 * plane], at[3 * plane],
                  at[4 * plane], at[5 * plane], at[6 * plane], at[7 * plane]};
  }
}

NEARLIGHT_INLINE void store_row(const StridedImage& image, const Pixel* from, std::int64_t count, float* to) {
  if (image.channel_stride == 1) {
    for (std::int64_t w = 0; w < count; ++w)
      std::memcpy(to + w * image.token_stride, &from[w], sizeof(Pixel));
    return;
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (std::int64_t w = 0; w < count; ++w) to[lane * image.channel_stride + w] = from[w][lane];
  }
}

// `sample` is the patch's sample as `image` counts them.
NEARLIGHT_INLINE void load_padded(const Shape& shape, const StridedImage& image, std::int64_t sample,
                                  const Patch& patch, Tile& tile) {
  const std::int64_t padded_width = (patch.columns.size() + kStrip - 1) / kStrip * kStrip + kHalo;
  const std::int64_t left = patch.columns.begin - kFilterReach;
  const Range inside{std::max<std::int64_t>(left, 0),
                     std::min<std::int64_t>(left + padded_width, shape.width)};
  for (std::int64_t i = 0; i < patch.rows.size() + kHalo; ++i) {
    const std::int64_t h = patch.rows.begin + i - kFilterReach;
    for (std::int64_t j = 0; j < padded_width; ++j) tile.padded[i][j] = Pixel{};
    if (h < 0 || h >= shape.height) continue;
    load_row(image, image.at(sample, h * shape.width + inside.begin, patch.channel), inside.size(),
             &tile.padded[i][inside.begin - left]);
  }
}

// Adds the convolution to what the tile's result holds.
NEARLIGHT_INLINE void convolve_row(Tile& tile, std::int64_t h, std::int64_t width) {
  for (std::int64_t w = 0; w < width; w += kStrip) {
    Pixel sums[kStrip] = {};
    for (int i = 0; i < kFilterSize; ++i) {
#pragma GCC unroll 7
      for (int j = 0; j < kFilterSize; ++j) {
        const Pixel tap = tile.filter[i * kFilterSize + j];
#pragma GCC unroll 7
        for (int p = 0; p < kStrip; ++p) sums[p] += tap * tile.padded[h + i][w + p + j];
      }
    }
#pragma GCC unroll 7
    for (int p = 0; p < kStrip; ++p) {
      if (w + p < width) tile.result[h][w + p] += sums[p];
    }
  }
}

NEARLIGHT_INLINE void add_lanes(const Pixel& value, double* sums) {
  for (int lane = 0; lane < kLanes; ++lane) sums[lane] += value[lane];
}

NEARLIGHT_INLINE void correlate(const Tile& tile, const Patch& patch, std::int64_t channels, double* sums) {
  for (int i = 0; i < kFilterSize; ++i) {
    Pixel taps[kFilterSize] = {};
    for (std::int64_t h = 0; h < patch.rows.size(); ++h) {
      for (std::int64_t w = 0; w < patch.columns.size(); ++w) {
#pragma GCC unroll 7
        for (int j = 0; j < kFilterSize; ++j) taps[j] += tile.x[h][w] * tile.padded[h + i][w + j];
      }
    }
#pragma GCC unroll 7
    for (int j = 0; j < kFilterSize; ++j) {
      add_lanes(taps[j], sums + (kFilterTaps - 1 - i * kFilterSize - j) * channels);
    }
  }
}

NEARLIGHT_VECTORISED void run_patch(const BackwardProblem& problem, const DepthwiseJob& job,
                                    const Patch& patch, Tile& tile) {
  const Shape& shape = problem.shape;
  const StridedImage x(problem.x, shape);
  const StridedImage dy(problem.grad_y, shape);
  const StridedImage dx(problem.grad_x, shape);
  const std::int64_t width = patch.columns.size();
  const float scale = problem.sample_scale(static_cast<int>(patch.sample));
  double* sums = job.sums + patch.channel;
  load_padded(shape, StridedImage({.data = job.tokens}, shape), patch.sample - job.first_sample, patch, tile);
  for (std::int64_t h = 0; h < patch.rows.size(); ++h) {
    const std::int64_t token = (patch.rows.begin + h) * shape.width + patch.columns.begin;
    load_row(x, x.at(patch.sample, token, patch.channel), width, tile.x[h]);
    load_row(dy, dy.at(patch.sample, token, patch.channel), width, tile.result[h]);
    Pixel du_sum{};
    Pixel dy_sum{};
    for (std::int64_t w = 0; w < width; ++w) {
      du_sum += tile.padded[h + kFilterReach][w + kFilterReach];
      dy_sum += tile.result[h][w];
    }
    add_lanes(du_sum, sums + kSumOfDu * shape.channels);
    add_lanes(dy_sum * scale, sums + kSumOfBranch * shape.channels);
    convolve_row(tile, h, width);
    store_row(dx, tile.result[h], width, dx.at(patch.sample, token, patch.channel));
  }
  correlate(tile, patch, shape.channels, sums);
}

NEARLIGHT_VECTORISED void run_patch(const ForwardProblem& problem, const DepthwiseJob& job,
                                    const Patch& patch, Tile& tile) {
  const Shape& shape = problem.shape;
  const StridedImage u({.data = job.tokens}, shape);
  const std::int64_t width = patch.columns.size();
  Pixel bias;
  std::memcpy(&bias, problem.parameters.dwconv_bias + patch.channel, sizeof(Pixel));
  load_padded(shape, StridedImage(problem.x, shape), patch.sample, patch, tile);
  for (std::int64_t h = 0; h < patch.rows.size(); ++h) {
    const std::int64_t token = (patch.rows.begin + h) * shape.width + patch.columns.begin;
    for (std::int64_t w = 0; w < width; ++w) tile.result[h][w] = bias;
    convolve_row(tile, h, width);
    store_row(u, tile.result[h], width, u.at(patch.sample - job.first_sample, token, patch.channel));
  }
}

template <class Problem>
void run_job(const Problem& problem, const DepthwiseJob& job, bool flip_filter) {
  const std::int64_t height = problem.shape.height;
  const std::int64_t width = problem.shape.width;
  Tile& tile = *reinterpret_cast<Tile*>(job.tile);
  for (std::int64_t channel = job.channels.begin; channel < job.channels.end; channel += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const float* filter = problem.parameters.dwconv_weight + (channel + lane) * kFilterTaps;
      for (int tap = 0; tap < kFilterTaps; ++tap) {
        tile.filter[tap][lane] = filter[flip_filter ? kFilterTaps - 1 - tap : tap];
      }
    }
    for (std::int64_t row = job.image_rows.begin; row < job.image_rows.end;) {
      const std::int64_t top = row % height;
      const Range rows{top, std::min({top + kPatchRows, height, top + job.image_rows.end - row})};
      for (std::int64_t left = 0; left < width; left += kPatchColumns) {
        const Range columns{left, std::min(left + kPatchColumns, width)};
        run_patch(problem, job, {job.first_sample + row / height, rows, columns, channel}, tile);
      }
      row += rows.size();
    }
  }
}

}  // namespace

void depthwise_forward(const ForwardProblem& problem, const DepthwiseJob& job) {
  run_job(problem, job, false);
}

void depthwise_backward(const BackwardProblem& problem, const DepthwiseJob& job) {
  run_job(problem, job, true);
}

}  // namespace nearlight::convnext::cpu
