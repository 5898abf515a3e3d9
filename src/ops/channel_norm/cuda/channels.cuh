// A thread's eight channels of a row. Four lie in each half of it, so that a warp's accesses fill whole
// sectors in every dtype.
#pragma once

#include "cuda/element.cuh"
#include "ops/channel_norm/problem.hpp"

namespace nearlight::channel_norm::gpu {

using cuda::Octet;

inline constexpr int kQuad = 4;

/// What a kernel knows of an input's dtype when it is compiled. The rest is a branch that all threads take.
enum class Bits : std::uint8_t { sixteen, thirty_two, any };

template <Bits Known>
__device__ bool holds_floats(DType dtype) {
  return Known == Bits::any ? dtype == DType::f32 : Known == Bits::thirty_two;
}

/// The channels as they lie in memory. 16-bit numbers fill half of each vector.
template <Bits Known>
struct Fetched {
  uint4 quads[2];

  [[nodiscard]] __device__ Octet widened(DType dtype) const {
    if (holds_floats<Known>(dtype)) return cuda::PackedOctet<float>{{quads[0], quads[1]}}.unpacked();
    const uint4 bits{quads[0].x, quads[0].y, quads[1].x, quads[1].y};
    if (dtype == DType::bf16) return cuda::PackedOctet<__nv_bfloat16>{{bits}}.unpacked();
    return cuda::PackedOctet<__half>{{bits}}.unpacked();
  }
};

/// They lie beyond the row where it has more lanes than it needs.
struct Channels {
  int count;
  int octet;

  [[nodiscard]] __device__ bool exist() const { return octet * Octet::kSize < count; }
  [[nodiscard]] __device__ int at(int i) const { return i / kQuad * (count / 2) + octet * kQuad + i % kQuad; }

  [[nodiscard]] __device__ Octet of(Rows vector, float if_missing) const {
    Octet values;
    cuda::with_element_type(vector.dtype, [&]<class T>(T) {
      const T* from = static_cast<const T*>(vector.data);
#pragma unroll
      for (int i = 0; i < Octet::kSize; ++i)
        values[i] = from != nullptr && exist() ? static_cast<float>(from[at(i)]) : if_missing;
    });
    return values;
  }

  template <class Quad>
  [[nodiscard]] __device__ Quad& quad(Rows rows, int row, int half) const {
    const unsigned octets = static_cast<unsigned>(count) / Octet::kSize;
    Quad* in_first_row = static_cast<Quad*>(rows.data) + (half * octets + octet);
    const unsigned row_bytes = 2 * octets * sizeof(Quad);
    return *reinterpret_cast<Quad*>(reinterpret_cast<char*>(in_first_row) +
                                    std::uint64_t{static_cast<unsigned>(row)} * row_bytes);
  }

  /// Zeros where there is nothing to read.
  template <Bits Known>
  [[nodiscard]] __device__ Fetched<Known> fetch(Rows rows, int row, bool is_there) const {
    Fetched<Known> fetched;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (holds_floats<Known>(rows.dtype)) {
        fetched.quads[half] = is_there && exist() ? quad<uint4>(rows, row, half) : uint4{};
      } else {
        const uint2 bits = is_there && exist() ? quad<uint2>(rows, row, half) : uint2{};
        fetched.quads[half] = {bits.x, bits.y, 0, 0};
      }
    }
    return fetched;
  }

  template <class T>
  __device__ void store(Rows rows, int row, bool is_there, const Octet& values) const {
    if (!is_there || !exist()) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* v = values.values + half * kQuad;
      if constexpr (cuda::kIsFloat<T>) {
        quad<float4>(rows, row, half) = {v[0], v[1], v[2], v[3]};
      } else {
        quad<uint2>(rows, row, half) = {cuda::pack_pair<T>(v[0], v[1]), cuda::pack_pair<T>(v[2], v[3])};
      }
    }
  }
};

}  // namespace nearlight::channel_norm::gpu
