// Top-k and top-p of a kept row without a sort: a nine-way search for the value at which to cut.
#pragma once

#include "kit/gpu/logits.cuh"

namespace nearlight::kit {

struct Range {
  float low;
  float high;
};

/// The range of the k-th largest value. If each full warp has enough values from `low` on, so has the row.
template <typename T, int Width>
__device__ Range range_of_kth(Row<Width>& row, const Kept<T, Width>& x, int k) {
  const float mine = own_largest(row, x).value;
  const float high = row.lanes.largest(mine);
  const int full = row.full_warps();
  float low = full > 0 ? high : kLowest;
  for (int found = full; found < k && low > kLowest; found += full)
    low = row.lanes.largest(mine < low ? mine : kLowest);
  if (full > 0 && row.warp() >= full) low = -kLowest;
  const auto bounds = row.over_warps(Both<Largest, Largest>{{-low}, {high}}).total;
  return {-bounds.first.value, bounds.second.value};
}

/// The largest value of the range for which `weight(x)`, summed over all x from that value on, reaches
/// `need`.
template <typename T, int Width, typename Weight>
__device__ float cutoff(Row<Width>& row, const Kept<T, Width>& x, Range range, float need, Weight weight) {
  constexpr int kProbes = 8;
  constexpr int kUnusedBits = 32 - (8 * sizeof(T));
  // Keys count the values of T in their order.
  const auto key_of = [](float value) {
    const int size = static_cast<int>(__float_as_uint(fabsf(value)) >> kUnusedBits);
    return value < 0 ? -size : size;
  };
  const auto value_of = [](int key) {
    const float size = __uint_as_float(static_cast<unsigned>(abs(key)) << kUnusedBits);
    return key < 0 ? -size : size;
  };
  auto low = static_cast<unsigned>(key_of(range.low));
  unsigned span = static_cast<unsigned>(key_of(range.high)) - low;
  unsigned alive = kAllLanes;  // a bit for the turns, modulo 32, that may hold a value in the range
  ptx::wait_for_copies();
  while (span > 0) {
    const unsigned step = (span / (kProbes + 1)) + 1;
    const auto offset = [&](int probe) { return min(static_cast<unsigned>(probe) * step, span); };
    const auto probes =
        pack_of<kProbes>([&](int at) { return value_of(static_cast<int>(low + offset(at + 1))); });
    const float least = value_of(static_cast<int>(low));
    unsigned left = 0;
    for (int turn = 0; turn < row.turns(); ++turn) {
      const Place<Width> at = row.place(turn);
      const unsigned bit = 1U << (turn % 32);
      if ((alive & bit) != 0 && at.column < at.end && max_of(x.fetch(at)) > least) left |= bit;
    }
    alive = left;
    Floats<kProbes> sums{};
    for (; left != 0; left &= left - 1) {
      for (int turn = __ffs(static_cast<int>(left)) - 1; turn < row.turns(); turn += 32) {
        const Place<Width> at = row.place(turn);
        const Floats<Width> values = at.masked(x(at), kLowest);
#pragma unroll
        for (int next = 0; next < Width; ++next) {
          const float value = values[next];
          if (value <= least) continue;
          const float amount = weight(value);
          sums = sums + map([&](float probe) { return value >= probe ? amount : 0; }, probes);
        }
      }
    }
    const int reached = sum_of(map([&](float sum) { return sum >= need ? 1 : 0; }, row.total(sums)));
    const unsigned last = reached == kProbes ? span : offset(reached + 1) - 1;
    const unsigned first = offset(reached);
    low += first;
    span = last - first;
  }
  return value_of(static_cast<int>(low));
}

}  // namespace nearlight::kit
