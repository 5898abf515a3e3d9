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

/// Good to 2⁻¹¹.
__device__ inline float tanh_approx(float x) {
  float result = 0;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

}  // namespace nearlight::ptx
