// Rounding to 8-bit and 4-bit floats. Both round to nearest even, and saturate.
#pragma once

#include <cuda_fp8.h>

#include "kit/gpu/functions.cuh"

namespace nearlight::kit {

inline constexpr float kLargestE4m3 = 448;

template <int Width>
__device__ Stored<Byte, Width> to_e4m3(const Floats<Width>& x) {
  Stored<Byte, Width> codes{};
#pragma unroll
  for (int at = 0; at < Width; at += 2) {
    const unsigned pair = __nv_cvt_float2_to_fp8x2({x[at], x[(at + 1) % Width]}, __NV_SATFINITE, __NV_E4M3);
    codes.words[at / 4] |= pair << (8 * (at % 4));
  }
  return codes;
}

template <int Width>
__device__ Floats<Width> from_e4m3(const Stored<Byte, Width>& codes) {
  return pack_of<Width>([&](int at) {
    const auto pair = static_cast<__nv_fp8x2_storage_t>(codes.words[at / 4] >> (8 * (at & 2)));
    const __half2_raw halves = __nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3);
    return ptx::float_of_half(at % 2 == 0 ? halves.x : halves.y);
  });
}

/// The scale that takes a largest magnitude to the largest code.
struct E4m3Scale {
  float magnitude;

  __device__ explicit E4m3Scale(float largest, float least = 1e-10F) : magnitude(fmaxf(largest, least)) {}

  [[nodiscard]] __device__ float value() const { return magnitude * (1 / kLargestE4m3); }

  template <int Width>
  [[nodiscard]] __device__ Stored<Byte, Width> codes(const Floats<Width>& x) const {
    return to_e4m3(divided(x * kLargestE4m3, magnitude));
  }
};

/// Two to a byte, the first in its low half.
template <int Width>
__device__ Stored<Byte, Width / 2> to_e2m1(const Floats<Width>& x) {
  constexpr float kRounder = 0x1p23F;  // a sum with it has a whole number in its low bits
  Stored<Byte, Width / 2> codes{};
#pragma unroll
  for (int at = Width - 1; at >= 0; --at) {
    // The code is a concave function of the size, in four straight pieces.
    const float size = fabsf(x[at]);
    const float code = fminf(fminf(fmaf(size, 2, kRounder), size + (kRounder + 2)),
                             fminf(fmaf(size, 0.5F, kRounder + 4), kRounder + 7));
    unsigned& word = codes.words[at / 8];
    word = __funnelshift_l(__float_as_uint(x[at]), word, 1);
    word = (word * 8) + (__float_as_uint(code) & 7U);
  }
  return codes;
}

/// One block of the NVFP4 format.
__device__ inline void store_nvfp4(const Floats<16>& x, float global_scale, Byte* codes, Byte* scale) {
  const Floats<1> wanted = divided(Floats<1>{{magnitude_of(x)}}, 6 * global_scale);
  const Stored<Byte, 1> rounded = to_e4m3(Floats<1>{{fmaxf(wanted[0], 0x1p-6F)}});
  store(scale, rounded);
  store(codes, to_e2m1(x * ptx::reciprocal(from_e4m3(rounded)[0] * global_scale)));
}

}  // namespace nearlight::kit
