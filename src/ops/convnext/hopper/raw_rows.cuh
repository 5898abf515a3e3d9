// Floats are copied into a panel as they are, half a row to each plane, and split there. So no registers
// wait for them. Sixteen lanes share a row.
#pragma once

#include "ops/convnext/hopper/panel.cuh"

namespace nearlight::convnext::hopper {

class RawRows {
 public:
  __device__ RawRows(Panel& panel, int row) : first_(panel.planes[0] + row * kRowBytes), row_(row) {}

  __device__ static int column() { return thread_index() % 16 * 4; }

  // `down` is a multiple of eight rows.

  __device__ void start(int down, const float* from, bool valid = true) const {
    ptx::copy_async_16(ptx::shared_address(raw(down)), from, valid);
  }

  /// The warp must meet between this and `write`.
  [[nodiscard]] __device__ float4 read(int down) const { return *reinterpret_cast<const float4*>(raw(down)); }

  __device__ void write(int down, float4 values) const {
    const auto left = Split::round(values.x, values.y);
    const auto right = Split::round(values.z, values.w);
    std::byte* to = first_ + down * kRowBytes + (column() / 8 ^ row_ % 8) * 16 + column() % 8 * 2;
#pragma unroll
    for (int plane = 0; plane < 2; ++plane)
      *reinterpret_cast<uint2*>(to + plane * kPlaneBytes) = {left.planes[plane], right.planes[plane]};
  }

  /// For columns that are hidden channels.
  __device__ void write_reordered(int down, float4 values) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const Split::Pair pair = h == 0 ? Split::round(values.x, values.z) : Split::round(values.y, values.w);
      std::byte* to = first_ + down * kRowBytes + ((column() / 16 * 2 + h) ^ row_ % 8) * 16 + column() % 16;
#pragma unroll
      for (int plane = 0; plane < 2; ++plane)
        *reinterpret_cast<std::uint32_t*>(to + plane * kPlaneBytes) = pair.planes[plane];
    }
  }

 private:
  [[nodiscard]] __device__ std::byte* raw(int down) const {
    return first_ + down * kRowBytes + column() / 32 * kPlaneBytes + (column() / 4 % 8 ^ row_ % 8) * 16;
  }

  std::byte* first_;
  int row_;
};

/// Where row `row` of a panel of V has its hidden channel: of 16, row 8h + g has channel 2g + h.
__device__ constexpr int hidden_of_row(int row) { return row / 16 * 16 + row % 8 * 2 + row / 8 % 2; }

}  // namespace nearlight::convnext::hopper
