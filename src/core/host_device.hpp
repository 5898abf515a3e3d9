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

}  // namespace nearlight
