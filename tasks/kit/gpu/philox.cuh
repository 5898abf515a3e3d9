#pragma once

#include "kit/gpu/pack.cuh"

namespace nearlight::kit {

/// Philox4x32-10: four random words for a 64-bit counter.
__device__ inline Pack<unsigned, 4> philox(std::uint64_t seed, std::uint64_t counter) {
  const auto low = [](std::uint64_t both) { return static_cast<unsigned>(both); };
  const auto high = [](std::uint64_t both) { return static_cast<unsigned>(both >> 32U); };
  Pack<unsigned, 4> words{{low(counter), high(counter), 0, 0}};
#pragma unroll
  for (unsigned round = 0; round < 10; ++round) {
    const std::uint64_t first = std::uint64_t{words[0]} * 0xD2511F53U;
    const std::uint64_t second = std::uint64_t{words[2]} * 0xCD9E8D57U;
    words = {{high(second) ^ words[1] ^ (low(seed) + (round * 0x9E3779B9U)), low(second),
              high(first) ^ words[3] ^ (high(seed) + (round * 0xBB67AE85U)), low(first)}};
  }
  return words;
}

}  // namespace nearlight::kit
