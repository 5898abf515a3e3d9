// Threads take tiles that fit the first-level cache, so that each line is fetched once on either side.
#include <algorithm>
#include <cstring>

#include "core/host_device.hpp"
#include "ops/permute/backends.hpp"

namespace nearlight::permutation {
namespace {

constexpr std::int64_t kTileBytes = 16 << 10;
constexpr std::int64_t kFewestParallelTiles = 16;
constexpr std::int64_t kShortestInnerLoop = 8;

template <int Width>
void copy_line(std::byte* to, const std::byte* from, const Axis& line) {
  const auto [extent, to_stride, from_stride] = line;
  if (to_stride == Width && from_stride == Width && extent >= kShortestInnerLoop) {
    std::memcpy(to, from, extent * Width);
    return;
  }
  for (std::int64_t i = 0; i < extent; ++i)
    std::memcpy(to + (i * to_stride), from + (i * from_stride), Width);
}

/// The first axis is the innermost loop.
template <int Width>
void copy_box(std::byte* to, const std::byte* from, const Axis* axes, int rank) {
  const auto [extent, to_stride, from_stride] = axes[rank - 1];
  for (std::int64_t i = 0; i < extent; ++i) {
    if (rank == 2) {
      copy_line<Width>(to + (i * to_stride), from + (i * from_stride), axes[0]);
    } else {
      copy_box<Width>(to + (i * to_stride), from + (i * from_stride), axes, rank - 1);
    }
  }
}

template <int Width>
void copy_tile(const Layout& layout, const TileExtents& tile, std::int64_t number) {
  std::byte* to = layout.to;
  const std::byte* from = layout.from;
  std::array<Axis, 16> box{};  // a tile has at most 2¹⁴ words
  int rank = 0;
  for (int index = 0; index < layout.rank; ++index) {
    Axis axis = layout.axes[index];
    const std::int64_t tiles = ceil_div(axis.extent, tile[index]);
    const std::int64_t start = number % tiles * tile[index];
    number /= tiles;
    to += start * axis.to_stride;
    from += start * axis.from_stride;
    axis.extent = std::min(tile[index], axis.extent - start);
    if (axis.extent > 1) box[rank++] = axis;
  }
  if (box[0].extent < kShortestInnerLoop)
    std::swap(box[0], *std::ranges::max_element(box, {}, &Axis::extent));
  copy_box<Width>(to, from, box.data(), std::max(rank, 2));
}

}  // namespace

void copy_on_cpu(const Layout& layout) {
  const TileExtents tile = grow_tile(layout, source_order(layout), kTileBytes / layout.width, 1);
  std::int64_t tiles = 1;
  for (int axis = 0; axis < layout.rank; ++axis) tiles *= ceil_div(layout.axes[axis].extent, tile[axis]);
  with_width(layout.width, [&](auto width) {
    constexpr int kWidth = decltype(width)::value;
    if (tiles < kFewestParallelTiles) {
      for (std::int64_t number = 0; number < tiles; ++number) copy_tile<kWidth>(layout, tile, number);
      return;
    }
#pragma omp parallel for schedule(static)
    for (std::int64_t number = 0; number < tiles; ++number) copy_tile<kWidth>(layout, tile, number);
  });
}

}  // namespace nearlight::permutation
