// The kit's inline assembly.
#pragma once

#include <cuda_runtime.h>

// CUDA 12.0 lacks st.async.
#define NEARLIGHT_USES_CLUSTERS (__CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010)

namespace nearlight::kit::ptx {

__device__ inline unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

template <int Bytes>
__device__ void copy_async(void* shared, const void* global) {
  const unsigned to = shared_address(shared);
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(global) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(global), "n"(Bytes) : "memory");
  }
}

// The compiler may split a plain store of several words.
__device__ inline void store_global(uint2* to, uint2 words) {
  asm("st.global.wb.v2.u32 [%0], {%1, %2};" ::"l"(to), "r"(words.x), "r"(words.y) : "memory");
}

__device__ inline void store_global(uint4* to, uint4 words) {
  asm("st.global.wb.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words.x), "r"(words.y), "r"(words.z),
      "r"(words.w)
      : "memory");
}

__device__ inline void end_group_of_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Pending>
__device__ void wait_for_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// A barrier that counts one thread, and the bytes that the cluster sends to this block.
class Mailbox {
 public:
  /// By one thread, before the cluster meets.
  __device__ void open() {
#if NEARLIGHT_USES_CLUSTERS
    asm volatile(
        "mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(address())
        : "memory");
#endif
  }

  __device__ void expect([[maybe_unused]] int bytes) {
#if NEARLIGHT_USES_CLUSTERS
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
#endif
  }

  /// Writes to the same place in the shared memory of a block of the cluster, and tells that block's mailbox.
  __device__ void send([[maybe_unused]] unsigned* shared, [[maybe_unused]] int block,
                       [[maybe_unused]] unsigned word) {
#if NEARLIGHT_USES_CLUSTERS
    asm volatile(
        "{ .reg .u32 place, box; mapa.shared::cluster.u32 place, %0, %2; mapa.shared::cluster.u32 box, %1, "
        "%2;"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [place], %3, [box]; }"
        :
        : "r"(shared_address(shared)), "r"(address()), "r"(block), "r"(word)
        : "memory");
#endif
  }

  /// For the delivery of this number, from 0.
  __device__ void wait([[maybe_unused]] int delivery) {
#if NEARLIGHT_USES_CLUSTERS
    for (unsigned is_done = 0; is_done == 0;) {  // NOLINT(bugprone-infinite-loop)
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
          : "=r"(is_done)
          : "r"(address()), "r"(delivery % 2)
          : "memory");
    }
#endif
  }

 private:
  [[nodiscard]] __device__ unsigned address() const { return shared_address(&state_); }

  unsigned long long state_;
};

/// Returns once every block of the cluster has come here. It does not wait for stores.
__device__ inline void meet_cluster() {
#if NEARLIGHT_USES_CLUSTERS
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif
}

__device__ inline char* dynamic_shared() {
  extern __shared__ uint4 kit_dynamic_shared[];
  return reinterpret_cast<char*>(kit_dynamic_shared);
}

__device__ inline unsigned bfloat16_pair(float low, float high) {
  unsigned pair = 0;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline unsigned larger_bfloat16s(unsigned a, unsigned b) {
  unsigned pair = 0;
  asm("max.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

__device__ inline unsigned half_pair(float low, float high) {
  unsigned pair = 0;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

/// Of the low 16 bits.
__device__ inline float float_of_half(unsigned bits) {
  float value = 0;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<unsigned short>(bits)));
  return value;
}

// One instruction each, within two units in the last place. The logarithm errs by 2^-22 near 1.
__device__ inline float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float root(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace nearlight::kit::ptx
