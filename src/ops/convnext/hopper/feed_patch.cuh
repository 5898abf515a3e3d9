// A feeding warp's 16 channels of a tile, on their way from an image to the layout of a panel.
#pragma once

#include "ops/convnext/hopper/worker.cuh"

namespace nearlight::convnext::hopper {

inline constexpr int kFeedWarpRows = kChannels / kWorkerImageWarps;

/// Channel `i` of the thread's four, among the warp's. Eight lanes share them. In NCHW they lie so that the
/// swizzle leaves constant distances between a thread's stores.
__device__ inline int feed_row(Layout layout, int i) {
  const int group = fresh_lane() / 8;
  return layout == Layout::nchw ? group + 4 * i : 4 * group + i;
}

/// A thread has four channels of eight tokens.
template <Layout Order>
class FeedPatch {
 public:
  __device__ FeedPatch(const Worker& worker, const Image& image, const Tile& tile, int first_row) {
    const int plane = worker.sample_tokens();
    const int token = fresh_lane() % 8 * (kPlanar ? 4 : 8);
    const float* from =
        worker.at({image.data, image.dtype, Order}, tile, token, first_row + feed_row(Order, 0));
    ptx::pin(from);
    const auto load = [&](int offset, int later) {
      return token + later < tile.tokens ? __ldg(reinterpret_cast<const float4*>(from + offset)) : float4{};
    };
    if constexpr (kPlanar) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float4 four = load(i % 2 * kHalfTile, i % 2 * kHalfTile);
        const float values[] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int j = 0; j < 4; ++j) rows_[i / 2][i % 2 * 4 + j] = values[j];
        if (i % 2 == 1) ptx::pin(from += std::int64_t{4} * plane);
      }
    } else {
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const float4 four = load(j * kChannels, j);
        const float values[] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) rows_[i][j] = values[i];
      }
    }
  }

  [[nodiscard]] __device__ float largest_magnitude() const {
    float peak = 0;
#pragma unroll
    for (int i = 0; i < 32; ++i) peak = fmaxf(peak, fabsf(rows_[i / 8][i % 8]));
    return peak;
  }

  __device__ void add_rows_to(float (&sums)[4], float factor) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float (&row)[8] = rows_[i];
      const float sum = ((row[0] + row[1]) + (row[2] + row[3])) + ((row[4] + row[5]) + (row[6] + row[7]));
      sums[i] = fmaf(sum, factor, sums[i]);
    }
  }

  /// `to` has the warp's rows in a panel's layout.
  template <class Rounding>
  __device__ void store(std::byte* to, float factor = 1) const {
    const int column = fresh_lane() % 8;
    std::byte* const first = to + Panel::offset(feed_row(Order, 0), column / 2) + column % 2 * 8;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      typename Rounding::Pair pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j)
        pairs[j] = Rounding::round(rows_[i][2 * j] * factor, rows_[i][2 * j + 1] * factor);
#pragma unroll
      for (int plane = 0; plane < Rounding::kPlanes; ++plane) {
        const auto word = [&](int j) { return pairs[j].planes[plane]; };
        if constexpr (kPlanar) {
          std::byte* const row = first + plane * kPlaneBytes + 4 * i * kRowBytes;
          *reinterpret_cast<uint2*>(row + i % 2 * (kRowBytes / 2)) = {word(0), word(1)};
          *reinterpret_cast<uint2*>(row + (1 - i % 2) * (kRowBytes / 2)) = {word(2), word(3)};
        } else {
          *reinterpret_cast<uint4*>(to + Panel::offset(feed_row(Order, i), column) + plane * kPlaneBytes) = {
              word(0), word(1), word(2), word(3)};
        }
      }
    }
  }

 private:
  static constexpr bool kPlanar = Order == Layout::nchw;
  static constexpr int kHalfTile = kTileTokens / 2;

  float rows_[4][8];
};

/// Loads the thread's patch and calls visit(patch). Each layout has its own code, which saves moves.
template <class Visitor>
__device__ void with_feed_patch(const Worker& worker, const Image& image, const Tile& tile, int first_row,
                                const Visitor& visit) {
  if (image.layout == Layout::nchw) {
    visit(FeedPatch<Layout::nchw>(worker, image, tile, first_row));
  } else {
    visit(FeedPatch<Layout::nhwc>(worker, image, tile, first_row));
  }
}

}  // namespace nearlight::convnext::hopper
