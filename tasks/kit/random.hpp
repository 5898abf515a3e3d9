// Counter-based random numbers: a value depends only on its seed and index, on any device and in any order.
#pragma once

#include <cmath>
#include <cstdint>

#include "kit/primitives.hpp"

namespace nearlight::kit {

class Random {
 public:
  explicit constexpr Random(std::uint64_t seed) : key_(mix(seed)) {}

  /// An independent sequence, for the next tensor.
  constexpr Random split() { return Random(key_++); }

  [[nodiscard]] constexpr std::uint64_t bits(Index at) const {
    return mix(key_ + (static_cast<std::uint64_t>(at + 1) * 0x9E3779B97F4A7C15U));
  }

  /// From 0 up to `bound`, which is at most 2^32.
  [[nodiscard]] constexpr Index below(Index at, Index bound) const {
    return static_cast<Index>(((bits(at) >> 32U) * static_cast<std::uint64_t>(bound)) >> 32U);
  }

  /// In (0, 1].
  [[nodiscard]] NEARLIGHT_HOST_DEVICE float uniform(Index at) const { return unit(bits(at)); }

  /// Standard normal, by Box and Muller's method.
  [[nodiscard]] NEARLIGHT_HOST_DEVICE float normal(Index at) const {
    constexpr float kTurn = 6.2831853F;
    const std::uint64_t both = bits(at);
    return sqrtf(-2 * logf(unit(both))) * cosf(kTurn * unit(both << 24U));
  }

 private:
  // SplitMix64's finaliser.
  static constexpr std::uint64_t mix(std::uint64_t z) {
    z = (z ^ (z >> 30U)) * 0xBF58476D1CE4E5B9U;
    z = (z ^ (z >> 27U)) * 0x94D049BB133111EBU;
    return z ^ (z >> 31U);
  }
  static constexpr float unit(std::uint64_t bits) { return static_cast<float>((bits >> 40U) + 1) * 0x1p-24F; }

  std::uint64_t key_;
};

}  // namespace nearlight::kit
