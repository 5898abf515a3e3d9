#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define NEARLIGHT_HOST_DEVICE __host__ __device__
#else
#define NEARLIGHT_HOST_DEVICE
#endif

namespace nearlight {

template <class Integer, class Divisor>
NEARLIGHT_HOST_DEVICE constexpr Integer ceil_div(Integer value, Divisor divisor) {
  return (value + static_cast<Integer>(divisor) - 1) / static_cast<Integer>(divisor);
}

template <class Integer, class Multiple>
NEARLIGHT_HOST_DEVICE constexpr Integer round_up(Integer value, Multiple multiple) {
  return ceil_div(value, multiple) * static_cast<Integer>(multiple);
}

/// Within two units in the last place, without the subroutine that a GPU's exact division calls.
NEARLIGHT_HOST_DEVICE inline float quick_quotient(float value, float divisor) {
#ifdef __CUDA_ARCH__
  return __fdividef(value, divisor);
#else
  return value / divisor;
#endif
}

}  // namespace nearlight
