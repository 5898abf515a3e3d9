// One instruction each, with subnormals flushed to zero. The first two are good to about 2⁻²².
#pragma once

namespace nearlight::ptx {

__device__ inline float exp2_approx(float x) {
  float result = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ inline float reciprocal_approx(float x) {
  float result = 0;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// Good to 2⁻¹⁹.
__device__ inline double reciprocal_approx(double x) {
  double result = 0;
  asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(result) : "d"(x));
  return result;
}

/// Good to 2⁻²².
__device__ inline float inverse_root_approx(float x) {
  float result = 0;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// Good to 2⁻¹⁹.
__device__ inline double inverse_root_approx(double x) {
  double result = 0;
  asm("rsqrt.approx.ftz.f64 %0, %1;" : "=d"(result) : "d"(x));
  return result;
}

/// Good to 2⁻¹¹.
__device__ inline float tanh_approx(float x) {
  float result = 0;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

}  // namespace nearlight::ptx
