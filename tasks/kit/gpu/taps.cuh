// The short filters of a causal convolution, with one row of taps for each channel.
#pragma once

#include "kit/gpu/map.cuh"

namespace nearlight::kit {

inline constexpr int kMostTaps = 4;

/// The taps of a spot's channels, by how many tokens they look back. Those that a filter lacks are zero.
template <int Width>
__device__ Pack<Floats<Width>, kMostTaps> taps_by_lag(const Spot<Width>& at,
                                                      const Array<Bfloat16, 2>& weight) {
  const auto count = static_cast<int>(weight.shape[1]);
  const Bfloat16* const first = weight.data + (at.column * count);
  if (count == kMostTaps) {
    const auto all = fetch<Width * kMostTaps>(first);
    return pack_of<kMostTaps>([&](int lag) {
      return pack_of<Width>([&](int channel) { return all[((channel + 1) * kMostTaps) - 1 - lag]; });
    });
  }
  return pack_of<kMostTaps>([&](int lag) {
    return pack_of<Width>(
        [&](int channel) { return lag < count ? float{first[((channel + 1) * count) - 1 - lag]} : 0.0F; });
  });
}

}  // namespace nearlight::kit
