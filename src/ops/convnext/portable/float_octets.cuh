// Sums and results of the small kernels, eight floats at a time.
#pragma once

#include "cuda/element.cuh"
#include "cuda/reduce.cuh"

namespace nearlight::convnext::gpu {

/// The sum of the octets at `from` in `count` rows of `width`.
template <int Batch = 8>
__device__ cuda::Octet sum_octets(const float* from, std::int64_t width, int count) {
  struct Halves {
    float4 low, high;
    __device__ Halves operator+(const Halves& other) const {
      return {cuda::operator+(low, other.low), cuda::operator+(high, other.high)};
    }
  };
  const auto [low, high] = cuda::sum_loaded<Halves, Batch>(0, count, 1, [&](int row) {
    const auto* halves = reinterpret_cast<const float4*>(from + row * width);
    return Halves{__ldcg(halves), __ldcg(halves + 1)};
  });
  return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

/// For results, which may start at any float. L2 takes as long for a single float as for a whole sector.
__device__ inline void store_unaligned_octet(float* to, const cuda::Octet& values) {
  if (reinterpret_cast<std::uintptr_t>(to) % 16 == 0) return cuda::store_octet(to, values);
#pragma unroll
  for (int i = 0; i < cuda::Octet::kSize; ++i) to[i] = values[i];
}

}  // namespace nearlight::convnext::gpu
