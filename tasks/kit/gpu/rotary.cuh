// Rotary positions. A head is two halves, and each channel turns with its twin in the other.
#pragma once

#include "kit/gpu/pack.cuh"

namespace nearlight::kit {

/// The same channels of both halves; or their cosines and sines.
template <typename Values>
struct Twins {
  Values first;
  Values second;
};

/// One of a token's heads, of which those of the keys follow those of the queries.
class HeadOf {
 public:
  using Heads = Array<Bfloat16, 4>;

  __device__ HeadOf(const Heads& q, const Heads& k, int token, int head)
      : is_query_(head < q.shape[1]),
        start_(is_query_ ? &q(token, head, 0, 0) - q.data : &k(token, head - q.shape[1], 0, 0) - k.data) {}

  [[nodiscard]] __device__ Bfloat16* in(const Heads& q, const Heads& k) const {
    return (is_query_ ? q.data : k.data) + start_;
  }

 private:
  bool is_query_;
  Index start_;
};

/// `at` is a `Spot` or a `Place`.
template <typename At, typename T>
__device__ auto load_twins(const At& at, const T* head, int half) {
  const auto first = at.fetch(head);
  const auto second = at.fetch(head + half);
  return Twins<decltype(widened(first))>{widened(first), widened(second)};
}

template <typename At, typename T, typename Values>
__device__ void store_turned(const At& at, T* head, int half, const Twins<Values>& x,
                             const Twins<Values>& turn) {
  at.store(head, (x.first * turn.first) - (x.second * turn.second));
  at.store(head + half, (x.second * turn.first) + (x.first * turn.second));
}

}  // namespace nearlight::kit
