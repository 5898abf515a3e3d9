// The vocabulary that executor.hpp and its two back ends share.
#pragma once

#include <cstdint>

#include "core/host_device.hpp"
#include "kit/bfloat16.hpp"

/// Starts a lambda that runs on the device for which the file is being compiled.
#ifdef __CUDACC__
#define NEARLIGHT_LAMBDA [=] __device__
#else
#define NEARLIGHT_LAMBDA [=]
#endif

namespace nearlight::kit {

using Index = std::int64_t;

/// Three nested loops. Neighbours in the last should be neighbours in memory.
struct Extent {
  Index outer;
  Index middle;
  Index inner;
};

/// A dense row-major matrix.
template <typename T>
struct Matrix {
  T* data;
  Index rows;
  Index columns;

  NEARLIGHT_HOST_DEVICE T& operator()(Index row, Index column) const {
    return data[(row * columns) + column];
  }
};

enum class Transpose : std::uint8_t { neither, left, right };

}  // namespace nearlight::kit
