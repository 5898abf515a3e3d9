#pragma once

#include <cstdint>

#include "core/host_device.hpp"

namespace nearlight {

/// Divides numbers from 0 to 2^63 - 1 by a multiplication and a shift (Granlund and Montgomery's method),
/// where a GPU's own division takes dozens of instructions.
class Divisor {
 public:
  Divisor() = default;

  /// `divisor` is at least 1.
  explicit Divisor(std::int64_t divisor) : divisor_(divisor) {
    const auto plain = static_cast<std::uint64_t>(divisor);
    while ((std::uint64_t{1} << shift_) < plain) ++shift_;
    multiplier_ = static_cast<std::uint64_t>((((Wide{1} << shift_) - plain) << 64U) / plain) + 1;
  }

  [[nodiscard]] NEARLIGHT_HOST_DEVICE std::int64_t value() const { return divisor_; }

  [[nodiscard]] NEARLIGHT_HOST_DEVICE std::int64_t quotient(std::int64_t of) const {
    const auto plain = static_cast<std::uint64_t>(of);
#ifdef __CUDA_ARCH__
    const std::uint64_t high = __umul64hi(plain, multiplier_);
#else
    const auto high = static_cast<std::uint64_t>((Wide{plain} * multiplier_) >> 64U);
#endif
    return static_cast<std::int64_t>((high + plain) >> shift_);
  }

 private:
  using Wide = __uint128_t;

  std::int64_t divisor_ = 1;
  std::uint64_t multiplier_ = 1;
  unsigned shift_ = 0;
};

}  // namespace nearlight
