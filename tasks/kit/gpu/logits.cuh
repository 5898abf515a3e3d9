// What is asked of a row of logits: its largest, its sum of exponentials, and a draw. Keep it with `kLowest`.
#pragma once

#include "kit/gpu/row.cuh"

namespace nearlight::kit {

/// The sum of exp(x) is `total` times exp(`top`).
struct Exponentials {
  float top = kLowest;
  float total = 0;

  [[nodiscard]] __device__ float log_share(float x) const { return (x - top) - logf(total); }

  template <int Width>
  [[nodiscard]] __device__ Floats<Width> shares(const Floats<Width>& x, float of = 1) const {
    return quick_exp(x - top) * (of * ptx::reciprocal(total));
  }
};

__device__ inline Exponentials joined(Exponentials a, Exponentials b) {
  const float ratio = quick_exp(-fabsf(a.top - b.top));
  return {fmaxf(a.top, b.top), a.top > b.top ? fmaf(b.total, ratio, a.total) : fmaf(a.total, ratio, b.total)};
}

template <typename T, int Width>
__device__ Largest own_largest(const Row<Width>& row, const Kept<T, Width>& x) {
  return row.own([&](const Place<Width>& at) { return Largest{max_of(x.fetch(at))}; });
}

template <typename T, int Width>
__device__ float largest(Row<Width>& row, const Kept<T, Width>& x) {
  return row.total(own_largest(row, x)).value;
}

/// Of this warp's stretch.
template <typename T, int Width>
__device__ Exponentials warp_exponentials(const Row<Width>& row, const Kept<T, Width>& x) {
  const float top = row.lanes.total(own_largest(row, x)).value;
  return {top,
          row.lanes.total(row.own([&](const Place<Width>& at) { return sum_of(quick_exp(x(at) - top)); }))};
}

template <typename T, int Width>
__device__ Exponentials exponentials(Row<Width>& row, const Kept<T, Width>& x) {
  return row.over_warps(warp_exponentials(row, x)).total;
}

/// Of this thread's packs. `scores(place)` gives floats, or what is stored.
template <int Width, typename Scores>
__device__ FirstLargest own_first_largest(const Row<Width>& row, Scores scores) {
  FirstLargest best;
  Place<Width> where = row.place(0);
  row.each([&](const Place<Width>& at) {
    if (const float top = max_of(scores(at)); top > best.value) {
      best.value = top;
      where = at;
    }
  });
  if (best.value == -INFINITY) return best;
  const auto values = scores(where);
  return fold(pack_of<Width>([&](int at) { return FirstLargest{values[at], where.column + at}; }),
              [](FirstLargest a, FirstLargest b) { return b.value > a.value ? b : a; });
}

/// One thread writes the first column at which the running sum of `weights(place)` exceeds a share of all.
template <int Width, typename Weights>
__device__ void draw(Row<Width>& row, Weights weights, float share, int* drawn) {
  const float mine = row.lanes.total(row.own([&](const Place<Width>& at) { return sum_of(weights(at)); }));
  const Prefix<float> warps = row.over_warps(mine);
  float left = (share * warps.total) - warps.before;
  if (left < 0 || left >= mine) return;
  row.each_in_step([&](const Place<Width>& at) {
    if (left < 0) return;
    const Floats<Width> weight = at.masked(weights(at));
    const Prefix<float> prefix = row.lanes.prefix(sum_of(weight));
    float rest = left - prefix.before;
#pragma unroll
    for (int next = 0; next < Width; ++next) {
      if (rest >= 0 && rest < weight[next]) *drawn = at.column + next;
      rest -= weight[next];
    }
    left -= prefix.total;
  });
}

}  // namespace nearlight::kit
