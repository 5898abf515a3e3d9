// The element types float, __nv_bfloat16 and __half, and moving them as floats.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "nearlight/dtype.hpp"

namespace nearlight::cuda {

template <class T>
inline constexpr bool kIsFloat = std::is_same_v<T, float>;

/// Calls `visit` with a value of the element type that `dtype` names.
#pragma nv_exec_check_disable
template <class Visitor>
__host__ __device__ void with_element_type(DType dtype, const Visitor& visit) {
  if (dtype == DType::f32) {
    visit(float{});
  } else if (dtype == DType::bf16) {
    visit(__nv_bfloat16{});
  } else {
    visit(__half{});
  }
}

/// Rounds two floats to nearest; `first` goes to the lower address.
template <class Half>
__device__ std::uint32_t pack_pair(float first, float second) {
  if constexpr (std::is_same_v<Half, __half>) {
    const __half2_raw pair = __floats2half2_rn(first, second);
    return reinterpret_cast<const std::uint32_t&>(pair);
  } else {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(first, second);
    return reinterpret_cast<const std::uint32_t&>(pair);
  }
}

template <class Half>
__device__ float2 unpack_pair(std::uint32_t pair) {
  if constexpr (std::is_same_v<Half, __half>) {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  } else {
    return {__uint_as_float(pair << 16U), __uint_as_float(pair & 0xffff0000U)};
  }
}

template <class T>
__device__ float2 load_pair(const T* from) {
  if constexpr (kIsFloat<T>) {
    return *reinterpret_cast<const float2*>(from);
  } else {
    return unpack_pair<T>(*reinterpret_cast<const std::uint32_t*>(from));
  }
}

/// Eight neighbouring channels: every width is a multiple of eight.
struct Octet {
  static constexpr int kSize = 8;
  float values[kSize];

  __device__ static Octet ones() { return {{1, 1, 1, 1, 1, 1, 1, 1}}; }

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

/// `l2` is for what another block of a running kernel wrote, of which L1 may hold an older copy.
enum class Cache : std::uint8_t { l1, l2 };

/// An octet as it lies in memory, which for 16-bit types takes half the registers.
template <class T>
struct PackedOctet {
  uint4 vectors[sizeof(T) / 2];

  /// The octet is aligned to 16 bytes.
  template <Cache Level = Cache::l1>
  __device__ static PackedOctet load(const void* tensor, std::int64_t offset) {
    const auto* from = reinterpret_cast<const uint4*>(static_cast<const T*>(tensor) + offset);
    PackedOctet packed;
#pragma unroll
    for (unsigned i = 0; i < sizeof(T) / 2; ++i)
      packed.vectors[i] = Level == Cache::l2 ? __ldcg(from + i) : from[i];
    return packed;
  }

  [[nodiscard]] __device__ Octet unpacked() const {
    const uint4 bits = vectors[0];
    if constexpr (kIsFloat<T>) {
      const uint4 more = vectors[1];
      return {{__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z),
               __uint_as_float(bits.w), __uint_as_float(more.x), __uint_as_float(more.y),
               __uint_as_float(more.z), __uint_as_float(more.w)}};
    } else {
      const float2 a = unpack_pair<T>(bits.x);
      const float2 b = unpack_pair<T>(bits.y);
      const float2 c = unpack_pair<T>(bits.z);
      const float2 d = unpack_pair<T>(bits.w);
      return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
    }
  }
};

template <Cache Level = Cache::l1, class T>
__device__ Octet load_octet(const T* from) {
  return PackedOctet<T>::template load<Level>(from, 0).unpacked();
}

/// For parameters, which may start at any float.
__device__ inline Octet load_unaligned_octet(const float* from) {
  if (reinterpret_cast<std::uintptr_t>(from) % 16 == 0) return load_octet(from);
  Octet octet;
#pragma unroll
  for (int i = 0; i < Octet::kSize; ++i) octet[i] = from[i];
  return octet;
}

/// The values that storing as T and loading again would give.
template <class T>
__device__ Octet rounded_to(Octet values) {
  if constexpr (!kIsFloat<T>) {
#pragma unroll
    for (int i = 0; i < Octet::kSize; i += 2) {
      const float2 pair = unpack_pair<T>(pack_pair<T>(values[i], values[i + 1]));
      values[i] = pair.x;
      values[i + 1] = pair.y;
    }
  }
  return values;
}

template <class T>
__device__ void store_octet(T* to, const Octet& v) {
  if constexpr (kIsFloat<T>) {
    reinterpret_cast<float4*>(to)[0] = {v[0], v[1], v[2], v[3]};
    reinterpret_cast<float4*>(to)[1] = {v[4], v[5], v[6], v[7]};
  } else {
    *reinterpret_cast<uint4*>(to) = {pack_pair<T>(v[0], v[1]), pack_pair<T>(v[2], v[3]),
                                     pack_pair<T>(v[4], v[5]), pack_pair<T>(v[6], v[7])};
  }
}

}  // namespace nearlight::cuda
