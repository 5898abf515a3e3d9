// Moves a sum of a weight and an adapter so that it differs from the weight by whole steps of a narrower
// type. It serves the Python package, which checks the matrices.
//
// Rounding to nearest would take a weight that the type holds exactly back to itself, and the adapter with
// it. Yet over a row of K entries an adapter adds up to √K times more than rounding errors do. So each entry
// steps with the probability that keeps its mean. The thresholds are fixed, so calls repeat bit for bit.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/host_device.hpp"
#include "nearlight/device.hpp"

namespace nearlight::convert {

/// Both matrices are row-major.
struct Dither {
  float* total = nullptr;
  const float* weight = nullptr;
  int rows = 0;
  int columns = 0;
  int dropped_bits = 0;  ///< those of a float that the narrow type lacks

  /// The new value of one entry.
  [[nodiscard]] NEARLIGHT_HOST_DEVICE float moved(float sum, float base, int row, int column) const {
    // Multiples of these, modulo 2³², spread evenly along rows, along columns and over the plane (the R2
    // sequence).
    constexpr std::uint32_t kRowStep = 0x3EC05657U;
    constexpr std::uint32_t kColumnStep = 0x6E1EF25AU;
    const std::uint32_t threshold =
        (static_cast<std::uint32_t>(row) * kRowStep + static_cast<std::uint32_t>(column) * kColumnStep) >>
        (32 - dropped_bits);
    // The weight's own last bits are left to the kernels, so an adapter of zeros changes nothing.
    const float exact = sum - (base - truncated(base, 0));
    return sum + (truncated(exact, threshold) - exact);
  }

 private:
  [[nodiscard]] NEARLIGHT_HOST_DEVICE float truncated(float value, std::uint32_t added) const {
    std::uint32_t bits = 0;
    memcpy(&bits, &value, sizeof(bits));
    bits = (bits + added) >> dropped_bits << dropped_bits;
    memcpy(&value, &bits, sizeof(bits));
    return value;
  }
};

/// Runs on the stream, and does not wait.
void run(const Dither& dither, Device device, StreamView stream);

namespace gpu {
void run(const Dither& dither, StreamView stream);
}

}  // namespace nearlight::convert
