// Work that the L2 cache does without the thread waiting for it (sm_90).
#pragma once

#include <cuda_runtime.h>

namespace nearlight::ptx {

/// `from` and `count` floats are both multiples of 16 bytes.
__device__ inline void prefetch_floats(const float* from, int count) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(count * 4));
}

/// CUDA's __stcg, which clang's headers lack.
__device__ inline void store_in_l2(float4* to, float4 value) {
  asm("st.global.cg.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(value.x), "f"(value.y), "f"(value.z),
      "f"(value.w)
      : "memory");
}

/// Adds to memory. The result repeats bit for bit where a single thread adds to each address.
__device__ inline void add_in_l2(float4* to, float4 value) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(value.x), "f"(value.y),
               "f"(value.z), "f"(value.w)
               : "memory");
}

}  // namespace nearlight::ptx
