#pragma once

#include <bit>
#include <cstdint>

#include "core/host_device.hpp"

namespace nearlight {

/// Divides numbers under 2³¹ by a fixed one in three instructions (Granlund and Montgomery), for the inner
/// loops, where a 64-bit multiplication would cost too much.
struct SmallDivisor {
  std::uint32_t value = 1;
  std::uint32_t multiplier = 1;
  std::uint32_t shift = 0;

  /// `value` is from 1 to 2³¹.
  static constexpr SmallDivisor of(std::int64_t value) {
    const auto wide = static_cast<std::uint64_t>(value);
    const auto shift = static_cast<std::uint32_t>(std::bit_width(wide - 1));
    const std::uint64_t multiplier = ((((std::uint64_t{1} << shift) - wide) << 32U) / wide) + 1;
    return {static_cast<std::uint32_t>(value), static_cast<std::uint32_t>(multiplier), shift};
  }

  [[nodiscard]] NEARLIGHT_HOST_DEVICE constexpr std::uint32_t quotient(std::uint32_t number) const {
    return (static_cast<std::uint32_t>((std::uint64_t{number} * multiplier) >> 32U) + number) >> shift;
  }

  /// Leaves the quotient in `number`, and returns the remainder.
  NEARLIGHT_HOST_DEVICE constexpr std::uint32_t split(std::uint32_t& number) const {
    const std::uint32_t whole = quotient(number);
    const std::uint32_t remainder = number - (whole * value);
    number = whole;
    return remainder;
  }
};

}  // namespace nearlight
