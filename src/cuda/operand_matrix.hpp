#pragma once

#include <cstdint>

#include "core/host_device.hpp"

namespace nearlight::cuda {

/// A row-major matrix as tensor cores read it. A 16-bit type is one plane. float is two planes of bfloat16:
/// the rounded value, and what rounding left over.
struct OperandMatrix {
  std::uint16_t* data = nullptr;
  std::int64_t plane_stride = 0;
  int rows = 0;
  int columns = 0;
  bool plain_floats = false;  // floats are not split, for the library's products

  [[nodiscard]] NEARLIGHT_HOST_DEVICE std::uint16_t* at(int plane, int row, int column) const {
    return data + plane * plane_stride + static_cast<std::int64_t>(row) * columns + column;
  }

  [[nodiscard]] NEARLIGHT_HOST_DEVICE float* float_at(int row, int column) const {
    return reinterpret_cast<float*>(data) + static_cast<std::int64_t>(row) * columns + column;
  }
};

}  // namespace nearlight::cuda
