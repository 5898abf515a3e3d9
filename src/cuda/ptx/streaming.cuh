#pragma once

#include <cuda_runtime.h>

namespace nearlight::ptx {

/// Stores 16 bytes to global memory that will not be read soon, so that the caches give them up first.
__device__ inline void store_streaming(void* to, uint4 value) {
  asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(value.x), "r"(value.y),
               "r"(value.z), "r"(value.w)
               : "memory");
}

}  // namespace nearlight::ptx
