// A call's arguments in the types that kernels compute with.
#pragma once

#include "kit/launch.cuh"

namespace nearlight::kit {

/// The bits of a float16.
struct Half {
  std::uint16_t bits;
};

template <>
inline bool holds<Half>(const DLTensor& tensor) {
  return tensor.dtype.code == kDLFloat && tensor.dtype.bits == 16;
}

/// Also the bits of an 8-bit float, or of two 4-bit floats.
using Byte = std::uint8_t;

inline float float_input(const Call& call, int number) {
  return static_cast<float>(call.scalar<double>(number));
}

inline int int_input(const Call& call, int number) { return count_as_int(call.scalar<std::int64_t>(number)); }

template <typename T, int Rank>
int extent(const Array<T, Rank>& array, int axis) {
  return count_as_int(array.shape[axis]);
}

inline void require(bool condition, const char* cause) {
  if (!condition) throw Failure(cause);
}

constexpr int power_of_two_from(Index least) {
  int power = 1;
  while (power < least && power < (1 << 30)) power *= 2;
  return power;
}

template <typename T>
NEARLIGHT_HOST_DEVICE constexpr T clamped(T value, T low, T high) {
  if (value < low) return low;
  return value > high ? high : value;
}

}  // namespace nearlight::kit
