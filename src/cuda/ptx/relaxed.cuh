// Values that one block stores while another reads them. Each word arrives whole, and orders nothing else.
#pragma once

#include <cuda_runtime.h>

namespace nearlight::ptx {

__device__ inline void store_relaxed(uint2* to, uint2 words) {
  asm volatile("st.relaxed.gpu.global.v2.b32 [%0], {%1, %2};" ::"l"(to), "r"(words.x), "r"(words.y)
               : "memory");
}

__device__ inline uint4 load_relaxed(const uint4* from) {
  uint4 words;
  asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(from)
               : "memory");
  return words;
}

}  // namespace nearlight::ptx
