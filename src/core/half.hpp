// float16 and bfloat16 as their bits, for host code. Narrowing rounds to nearest, ties to even.
#pragma once

#include <bit>
#include <cstdint>

namespace nearlight {

inline float widen_bfloat16(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16U); }

inline std::uint16_t narrow_to_bfloat16(float value) {
  const auto wide = std::bit_cast<std::uint32_t>(value);
  const bool is_nan = (wide & 0x7FFFFFFFU) > 0x7F800000U;
  return static_cast<std::uint16_t>(is_nan ? 0x7FFFU : (wide + 0x7FFFU + ((wide >> 16U) & 1U)) >> 16U);
}

inline float widen_float16(std::uint16_t bits) {
  const std::uint32_t size = bits & 0x7FFFU;
  // A float32's exponent is biased by 112 more; Inf and NaN move twice as far, to the top.
  const std::uint32_t moved = (size << 13U) + ((size >= 0x7C00U ? 224U : 112U) << 23U);
  const float magnitude = size < 0x400U ? static_cast<float>(size) * 0x1p-24F : std::bit_cast<float>(moved);
  return bits >= 0x8000U ? -magnitude : magnitude;
}

inline std::uint16_t narrow_to_float16(float value) {
  const auto wide = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t size = wide & 0x7FFFFFFFU;
  std::uint32_t bits = 0;
  if (size >= std::bit_cast<std::uint32_t>(65536.0F)) {
    bits = size > 0x7F800000U ? 0x7FFFU : 0x7C00U;
  } else if (size < std::bit_cast<std::uint32_t>(0x1p-14F)) {
    // Floats beside 0.5 are 2^-24 apart, as subnormal halves are, so the addition rounds.
    bits =
        std::bit_cast<std::uint32_t>(std::bit_cast<float>(size) + 0.5F) - std::bit_cast<std::uint32_t>(0.5F);
  } else {
    bits = (size - (112U << 23U) + 0xFFFU + ((size >> 13U) & 1U)) >> 13U;
  }
  return static_cast<std::uint16_t>(bits | ((wide >> 16U) & 0x8000U));
}

}  // namespace nearlight
