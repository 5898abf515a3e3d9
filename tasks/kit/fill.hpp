// What Draw puts at each place of a tensor, as one function for both devices.
#pragma once

#include <cstdint>

#include "kit/random.hpp"

namespace nearlight::kit {

struct Fill {
  enum class Kind : std::uint8_t {
    normal,
    coarse_normal,
    bits,
    recurring,
    uniform,
    skewed,
    distinct,
    ones,
    runs
  };

  Kind kind;
  void* data;
  int element_bytes;
  Index count;
  Random random;
  Index bound;  // or the number of ones or runs
  Index first;  // of the distinct values' sequence

  NEARLIGHT_HOST_DEVICE void operator()(Index at) const {
    if (kind == Kind::normal || kind == Kind::coarse_normal) {
      const float value = random.normal(at);
      if (element_bytes == 2) {
        static_cast<Bfloat16*>(data)[at] = value;
      } else {
        static_cast<float*>(data)[at] = kind == Kind::normal ? value : static_cast<float>(Bfloat16(value));
      }
    } else if (element_bytes == 1) {
      static_cast<std::uint8_t*>(data)[at] = static_cast<std::uint8_t>(integer(at));
    } else {
      static_cast<std::int32_t*>(data)[at] = static_cast<std::int32_t>(integer(at));
    }
  }

 private:
  [[nodiscard]] NEARLIGHT_HOST_DEVICE Index integer(Index at) const {
    switch (kind) {
      case Kind::recurring:
        return static_cast<std::uint32_t>(random.bits(count + random.below(at, bound)));
      case Kind::uniform:
        return random.below(at, bound);
      case Kind::skewed:
        return random.below(2 * at, random.below((2 * at) + 1, bound) + 1);
      case Kind::distinct:
        return shuffled(first + at, bound);
      case Kind::ones:
        return shuffled(at, count) < bound ? 1 : 0;
      case Kind::runs: {
        // Every run starts somewhere in its own stretch. Neighbouring runs differ in their lowest bit.
        const Index stretch = (((at + 1) * bound) - 1) / count;
        const Index begin = stretch * count / bound;
        const Index start = begin + random.below(stretch, ((stretch + 1) * count / bound) - begin);
        const Index run = stretch > 0 && at < start ? stretch - 1 : stretch;
        return (2 * random.below(bound + run, 1 << 30)) + (run % 2);
      }
      default:
        return static_cast<std::uint32_t>(random.bits(at));
    }
  }

  // A permutation of the numbers below `limit`: a Feistel network, repeated until its result is among them.
  [[nodiscard]] NEARLIGHT_HOST_DEVICE Index shuffled(Index value, Index limit) const {
    constexpr int kRounds = 4;
    int half = 1;
    while ((Index{1} << (2 * half)) < limit) ++half;
    const Index mask = (Index{1} << half) - 1;
    do {
      for (int round = 0; round < kRounds; ++round) {
        const Index low = value & mask;
        value = (low << half) | ((value >> half) ^ random.below((low * kRounds) + round, mask + 1));
      }
    } while (value >= limit);
    return value;
  }
};

void fill_on_gpu(const Fill& fill, void* stream);

}  // namespace nearlight::kit
