// Images are taken in patches of eight channels, copied so that a pixel is one vector whatever the layout.
// A patch's pixels lie a dilation apart, so the filter is dense on it. With d the patch of du and its halo,
// and F the flipped filter, dx[h,w] and x[h,w]'s share of dWd use one window:
//   dx[h,w] += Σ F[i,j] · d[h+i,w+j]        dF[i,j] += x[h,w] · d[h+i,w+j]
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
constexpr int kHalo = kLongestFilter - 1;

// The workspace promises no more than 16 bytes of alignment.
using Pixel [[gnu::vector_size(kLanes * sizeof(float)), gnu::aligned(4), gnu::may_alias]] = float;

struct Tile {
  Pixel padded[kPatchRows + kHalo][kPatchColumns + kHalo];
  Pixel x[kPatchRows][kPatchColumns];
  Pixel result[kPatchRows][kPatchColumns];
  Pixel filter[kLongestFilter * kLongestFilter];
};
static_assert(sizeof(Tile) <= kDepthwiseTileFloats * sizeof(float) && kPatchColumns % kStrip == 0);

// Pixels `step` apart along an axis.
struct Run {
  std::int64_t first;
  std::int64_t step;
  std::int64_t count;

  [[nodiscard]] std::int64_t at(std::int64_t index) const { return first + index * step; }

  // How many lie before `end`.
  [[nodiscard]] std::int64_t before(std::int64_t end) const {
    return std::min(ceil_div(std::max<std::int64_t>(end - first, 0), step), count);
  }
};

template <class Visitor>
void for_each_run(Range range, std::int64_t step, std::int64_t longest, const Visitor& visit) {
  for (std::int64_t start = range.begin; start < std::min(range.begin + step, range.end); ++start) {
    for (Run run{start, step, longest}; run.first < range.end; run.first = run.at(longest))
      visit(Run{run.first, step, run.before(range.end)});
  }
}

struct Patch {
  std::int64_t sample;
  Run rows;
  Run columns;
  std::int64_t channel;
};

// An image whose samples count from `first_sample`.
class Source {
 public:
  Source(const Image& image, const Shape& shape, std::int64_t first_sample = 0)
      : image_(image, shape), shape_(shape), first_sample_(first_sample) {}

  // A hidden pixel reads as zero.
  NEARLIGHT_INLINE void load_row(const Patch& patch, std::int64_t h, const Run& columns, Pixel* to) const {
    if (!shape_.filter.mask.given()) return load(at(patch, h, columns.first), columns, to);
    for (std::int64_t w = 0; w < columns.count; ++w) {
      to[w] = Pixel{};
      if (const float* from = at(patch, h, columns.at(w))) load(from, kOnePixel, to + w);
    }
  }

  NEARLIGHT_INLINE void store_row(const Patch& patch, std::int64_t h, const Pixel* from) const {
    if (!shape_.filter.mask.given()) return store(from, patch.columns, at(patch, h, patch.columns.first));
    for (std::int64_t w = 0; w < patch.columns.count; ++w) {
      if (float* to = at(patch, h, patch.columns.at(w))) store(from + w, kOnePixel, to);
    }
  }

 private:
  static constexpr Run kOnePixel{0, 1, 1};

  // Null for a hidden pixel.
  [[nodiscard]] float* at(const Patch& patch, std::int64_t h, std::int64_t w) const {
    const int token =
        shape_.token_at(static_cast<int>(patch.sample), static_cast<int>(h), static_cast<int>(w));
    return token < 0 ? nullptr : image_.at(patch.sample - first_sample_, token, patch.channel);
  }

  NEARLIGHT_INLINE void load(const float* from, Run run, Pixel* to) const {
    const std::int64_t step = run.step * image_.token_stride;
    const std::int64_t plane = image_.channel_stride;
    if (plane == 1) {
      for (std::int64_t w = 0; w < run.count; ++w) std::memcpy(&to[w], from + w * step, sizeof(Pixel));
      return;
    }
    for (std::int64_t w = 0; w < run.count; ++w) {
      const float* lane = from + w * step;
      to[w] = Pixel{lane[0],         lane[plane],     lane[2 * plane], lane[3 * plane],
                    lane[4 * plane], lane[5 * plane], lane[6 * plane], lane[7 * plane]};
    }
  }

  NEARLIGHT_INLINE void store(const Pixel* from, Run run, float* to) const {
    const std::int64_t step = run.step * image_.token_stride;
    const std::int64_t plane = image_.channel_stride;
    if (plane == 1) {
      for (std::int64_t w = 0; w < run.count; ++w) std::memcpy(to + w * step, &from[w], sizeof(Pixel));
      return;
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      for (std::int64_t w = 0; w < run.count; ++w) to[lane * plane + w * step] = from[w][lane];
    }
  }

  StridedImage image_;
  const Shape& shape_;
  std::int64_t first_sample_;
};

NEARLIGHT_INLINE void load_padded(const Shape& shape, const Filter& filter, const Source& source,
                                  const Patch& patch, Tile& tile) {
  const Run padded{patch.columns.first - filter.columns.padding, patch.columns.step,
                   round_up(patch.columns.count, kStrip) + filter.columns.taps - 1};
  const std::int64_t zeros = padded.before(0);
  const Run inside{padded.at(zeros), padded.step, padded.before(shape.pixel_columns()) - zeros};
  for (std::int64_t i = 0; i < patch.rows.count + filter.rows.taps - 1; ++i) {
    const std::int64_t h = patch.rows.at(i) - filter.rows.padding;
    for (std::int64_t j = 0, count = padded.count; j < count; ++j) tile.padded[i][j] = Pixel{};
    if (h >= 0 && h < shape.pixel_rows() && inside.count > 0)
      source.load_row(patch, h, inside, &tile.padded[i][zeros]);
  }
}

// Adds the convolution to what the tile's result holds. It finds the filter's columns among the constants.
template <int Columns = kLongestFilter>
NEARLIGHT_INLINE void convolve_row(Tile& tile, const Filter& filter, std::int64_t h, std::int64_t width) {
  if constexpr (Columns > 1) {
    if (filter.columns.taps < Columns) return convolve_row<Columns - 1>(tile, filter, h, width);
  }
  for (std::int64_t w = 0; w < width; w += kStrip) {
    Pixel sums[kStrip] = {};
    for (int i = 0; i < filter.rows.taps; ++i) {
#pragma GCC unroll 9
      for (int j = 0; j < Columns; ++j) {
        const Pixel tap = tile.filter[i * Columns + j];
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

NEARLIGHT_INLINE void add_row(const Pixel* row, std::int64_t width, float scale, double* sums) {
  Pixel sum{};
  for (std::int64_t w = 0; w < width; ++w) sum += row[w];
  add_lanes(sum * scale, sums);
}

template <int Columns = kLongestFilter>
NEARLIGHT_INLINE void correlate(const Tile& tile, const Patch& patch, const Shape& shape, double* sums) {
  if constexpr (Columns > 1) {
    if (shape.filter.columns.taps < Columns) return correlate<Columns - 1>(tile, patch, shape, sums);
  }
  for (int i = 0; i < shape.filter.rows.taps; ++i) {
    Pixel taps[Columns] = {};
    for (std::int64_t h = 0; h < patch.rows.count; ++h) {
      for (std::int64_t w = 0; w < patch.columns.count; ++w) {
#pragma GCC unroll 9
        for (int j = 0; j < Columns; ++j) taps[j] += tile.x[h][w] * tile.padded[h + i][w + j];
      }
    }
#pragma GCC unroll 9
    for (int j = 0; j < Columns; ++j) {
      const std::int64_t tap = shape.filter.taps() - 1 - i * Columns - j;
      add_lanes(taps[j], sums + (kFirstTapSum + tap) * shape.channels);
    }
  }
}

NEARLIGHT_VECTORISED void run_patch(const BackwardProblem& problem, const DepthwiseJob& job,
                                    const Patch& patch, Tile& tile) {
  const Shape& shape = problem.shape;
  const Filter flipped = shape.filter.flipped();
  const Source du({.data = job.tokens}, shape, job.first_sample);
  const std::int64_t width = patch.columns.count;
  const float scale = problem.sample_scale(static_cast<int>(patch.sample));
  double* sums = job.sums + patch.channel;
  load_padded(shape, flipped, du, patch, tile);
  for (std::int64_t h = 0; h < patch.rows.count; ++h) {
    const std::int64_t row = patch.rows.at(h);
    Source(problem.grad_y, shape).load_row(patch, row, patch.columns, tile.result[h]);
    if (problem.wants_parameters())
      add_row(tile.result[h], width, scale, sums + kSumOfBranch * shape.channels);
    if (problem.wants_filter()) {
      // With some paddings, the patch's own pixels are not among those that it reads.
      du.load_row(patch, row, patch.columns, tile.x[h]);
      add_row(tile.x[h], width, 1, sums + kSumOfDu * shape.channels);
      Source(problem.x, shape).load_row(patch, row, patch.columns, tile.x[h]);
    }
    if (problem.wants_input()) {
      convolve_row(tile, flipped, h, width);
      Source(problem.grad_x, shape).store_row(patch, row, tile.result[h]);
    }
  }
  if (problem.wants_filter()) correlate(tile, patch, shape, sums);
}

NEARLIGHT_VECTORISED void run_patch(const ForwardProblem& problem, const DepthwiseJob& job,
                                    const Patch& patch, Tile& tile) {
  const Shape& shape = problem.shape;
  const Source u({.data = job.tokens}, shape, job.first_sample);
  const std::int64_t width = patch.columns.count;
  Pixel bias;
  std::memcpy(&bias, problem.parameters.dwconv_bias + patch.channel, sizeof(Pixel));
  load_padded(shape, shape.filter, {problem.x, shape}, patch, tile);
  for (std::int64_t h = 0; h < patch.rows.count; ++h) {
    for (std::int64_t w = 0; w < width; ++w) tile.result[h][w] = bias;
    convolve_row(tile, shape.filter, h, width);
    u.store_row(patch, patch.rows.at(h), tile.result[h]);
  }
}

template <class Problem>
void run_job(const Problem& problem, const DepthwiseJob& job, bool flip_filter) {
  const Shape& shape = problem.shape;
  const std::int64_t height = shape.pixel_rows();
  const int taps = shape.filter.taps();
  Tile& tile = *reinterpret_cast<Tile*>(job.tile);
  for (std::int64_t channel = job.channels.begin; channel < job.channels.end; channel += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const float* filter = problem.parameters.dwconv_weight + (channel + lane) * taps;
      for (int tap = 0; tap < taps; ++tap)
        tile.filter[tap][lane] = filter[flip_filter ? taps - 1 - tap : tap];
    }
    for (std::int64_t row = job.image_rows.begin; row < job.image_rows.end;) {
      const Range own{row % height, std::min(height, row % height + job.image_rows.end - row)};
      for_each_run(own, shape.filter.rows.dilation, kPatchRows, [&](const Run& rows) {
        for_each_run({0, shape.pixel_columns()}, shape.filter.columns.dilation, kPatchColumns,
                     [&](const Run& columns) {
                       run_patch(problem, job, {job.first_sample + row / height, rows, columns, channel},
                                 tile);
                     });
      });
      row += own.size();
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
