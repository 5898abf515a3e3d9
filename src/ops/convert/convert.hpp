// Changes the dtype of several arrays in one launch. It serves the Python package, which checks them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "nearlight/device.hpp"
#include "nearlight/dtype.hpp"

namespace nearlight::convert {

/// Between floats and as many numbers of 16 bits.
struct Pair {
  float* wide = nullptr;
  void* narrow = nullptr;
  DType narrow_dtype = DType::bf16;
  std::int64_t count = 0;
};

inline constexpr std::size_t kMostPairs = 11;

/// Those that are not needed have a count of zero.
using Pairs = std::array<Pair, kMostPairs>;

/// Narrowing rounds to nearest, ties to even.
enum class Way : std::uint8_t { widen, narrow };

/// Runs on the stream, and does not wait.
void run(const Pairs& pairs, Way way, Device device, StreamView stream);

namespace gpu {
void run(const Pairs& pairs, Way way, StreamView stream);
}

}  // namespace nearlight::convert
