// The stencil skeleton: a block brings a tile of a plane to shared memory, with a halo around it.
#pragma once

#include "kit/gpu/map.cuh"

namespace nearlight::kit {

inline constexpr int kTileRows = 32;
inline constexpr int kTileColumns = 64;

/// What lies beyond a plane: its border's pixels, or its mirror image without them.
enum class Border : std::uint8_t { repeated, mirrored };

template <typename V>
struct Tile {
  int plane;
  int top;
  int left;
  int pitch;  // odd, so that a column's elements lie in different banks
  V* origin;
  V* spare;  // room for kTileRows rows of that pitch

  /// From the tile's first pixel, so the halo has negative rows and columns.
  __device__ V& operator()(int row, int column) const { return origin[(row * pitch) + column]; }
};

namespace detail {

template <Border Rule>
__device__ int within(int place, int length) {
  if constexpr (Rule == Border::mirrored) place = length - 1 - abs(length - 1 - abs(place));
  return clamped(place, 0, length - 1);
}

NEARLIGHT_HOST_DEVICE constexpr int tile_pitch(int reach) { return kTileColumns + (2 * reach) + 1; }

template <Border Rule, typename T, typename Body>
__global__ void __launch_bounds__(kBlockThreads)
    tiles_kernel(Array<T, 3> planes, Divisor down, Divisor across, int reach, Body body) {
  using V = std::conditional_t<std::is_integral_v<T>, int, float>;
  const auto block = static_cast<int>(blockIdx.x);
  const int pitch = tile_pitch(reach);
  V* const cells = reinterpret_cast<V*>(ptx::dynamic_shared());
  const Tile<V> tile{
      down.quotient(across.quotient(block)),  down.remainder(across.quotient(block)) * kTileRows,
      across.remainder(block) * kTileColumns, pitch,
      cells + (reach * pitch) + reach,        cells + ((kTileRows + (2 * reach)) * pitch)};
  const auto height = static_cast<int>(planes.shape[1]);
  const auto width = static_cast<int>(planes.shape[2]);
  for (int x = static_cast<int>(threadIdx.x % kLanes) - reach; x < kTileColumns + reach; x += kLanes) {
    const T* const column = &planes(tile.plane, 0, within<Rule>(tile.left + x, width));
#pragma unroll 4
    for (int y = static_cast<int>(threadIdx.x / kLanes) - reach; y < kTileRows + reach;
         y += kBlockThreads / kLanes) {
      const T* const from = column + (Index{within<Rule>(tile.top + y, height)} * width);
      if constexpr (std::is_same_v<T, V>) {
        ptx::copy_async<4>(&tile(y, x), from);
      } else {
        tile(y, x) = *from;
      }
    }
  }
  ptx::wait_for_copies();
  __syncthreads();
  body(tile, static_cast<int>(threadIdx.x));
}

}  // namespace detail

/// `body(tile, thread)` in 256 threads, with a `Tile<int>` or a `Tile<float>`. A tile may reach beyond its
/// plane.
template <Border Rule, typename T, typename Body>
void for_tiles(const Call& call, Array<T, 3> planes, int reach, Body body) {
  require(reach >= 0 && reach <= 32, "this solution takes a reach of at most 32");
  const Index down = ceil_div(planes.shape[1], kTileRows);
  const Index across = ceil_div(planes.shape[2], kTileColumns);
  const int bytes = 4 * 2 * (kTileRows + reach) * detail::tile_pitch(reach);
  launch_grid(call, {planes.shape[0] * down * across, kBlockThreads, bytes},
              detail::tiles_kernel<Rule, T, Body>, planes, Divisor(down), Divisor(across), reach, body);
}

}  // namespace nearlight::kit
