// Quick elementary functions, of numbers and of packs.
#pragma once

#include "kit/gpu/pack.cuh"

namespace nearlight::kit {

inline constexpr float kLog2OfE = 1.44269504089F;
inline constexpr float kLogOf2 = 0.69314718056F;
inline constexpr float kPi = 3.14159265359F;
/// The lowest finite bfloat16. Unlike minus infinity, it may be multiplied by zero.
inline constexpr float kLowest = -0x1.FEp127F;

__device__ inline float quick_exp(float x) { return ptx::exp2(x * kLog2OfE); }
__device__ inline float quick_log(float x) { return ptx::log2(x) * kLogOf2; }
__device__ inline float sigmoid(float x) { return ptx::reciprocal(1 + quick_exp(-x)); }
__device__ inline float softplus(float x) { return fmaxf(x, 0) + log1pf(quick_exp(-fabsf(x))); }

/// -log(x) for x from 0 to 1, with its digits near 1 too.
__device__ inline float negative_log(float x) {
  const float gap = 1 - x;
  return gap < 0x1p-6F ? gap * (1 + (gap * (0.5F + (gap * (1.0F / 3))))) : -quick_log(x);
}

template <int Width>
__device__ Floats<Width> quick_exp2(const Floats<Width>& x) {
  return map([](float one) { return ptx::exp2(one); }, x);
}

template <int Width>
__device__ Floats<Width> quick_exp(const Floats<Width>& x) {
  return quick_exp2(x * kLog2OfE);
}

template <int Width>
__device__ Floats<Width> silu(const Floats<Width>& x) {
  return map([](float one) { return one * sigmoid(one); }, x);
}

template <int Width>
__device__ Floats<Width> relu(const Floats<Width>& x) {
  return map([](float one) { return fmaxf(one, 0); }, x);
}

__device__ inline Floats<3> cross(Floats<3> a, Floats<3> b) {
  return pack_of<3>(
      [&](int at) { return (a[(at + 1) % 3] * b[(at + 2) % 3]) - (a[(at + 2) % 3] * b[(at + 1) % 3]); });
}

/// One step of Newton's method makes a quotient exact where a float can hold it, so that ties stay ties.
template <int Width>
__device__ Floats<Width> divided(const Floats<Width>& x, float divisor) {
  const float inverse = ptx::reciprocal(divisor);
  return map([&](float one) { return fmaf(fmaf(-one * inverse, divisor, one), inverse, one * inverse); }, x);
}

}  // namespace nearlight::kit
