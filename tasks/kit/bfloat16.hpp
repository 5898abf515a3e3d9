#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/host_device.hpp"

namespace nearlight::kit {

/// For storage only: it converts to and from float by itself, so that equations read the same in every type.
class Bfloat16 {
 public:
  Bfloat16() = default;

  /// Rounds to nearest, ties to even.
  NEARLIGHT_HOST_DEVICE Bfloat16(float value) {  // NOLINT(*-explicit-*)
    std::uint32_t wide = 0;
    memcpy(&wide, &value, sizeof(wide));
    const bool is_nan = (wide & 0x7FFFFFFFU) > 0x7F800000U;
    bits_ = static_cast<std::uint16_t>(is_nan ? 0x7FFFU : (wide + 0x7FFFU + ((wide >> 16U) & 1U)) >> 16U);
  }

  NEARLIGHT_HOST_DEVICE operator float() const {  // NOLINT(*-explicit-*)
    const std::uint32_t wide = std::uint32_t{bits_} << 16U;
    float value = 0;
    memcpy(&value, &wide, sizeof(value));
    return value;
  }

 private:
  std::uint16_t bits_ = 0;
};

/// The type in which to compute with values that are stored as `T`.
template <typename T>
using RealOf = std::conditional_t<std::is_same_v<T, Bfloat16>, float, T>;

}  // namespace nearlight::kit
