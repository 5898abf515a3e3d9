// Hopper's asynchronous products, which four warps issue together (sm_90a). Warp w of the four holds rows 16w
// to 16w + 15. With g = lane / 4 and q = lane % 4, sum[4i + 2h + p] is row g + 8h, column 8i + 2q + p, and
// four pairs of neighbouring sums make an `a` in registers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace nearlight::ptx {

/// Describes an operand in shared memory whose rows are 128 bytes, swizzled in groups of eight.
__device__ inline std::uint64_t swizzled_operand(std::uint32_t address) {
  constexpr std::uint32_t kGroupStride = 1024 / 16;
  constexpr std::uint32_t kSwizzle128 = 1U << 30U;
  return std::uint64_t{kGroupStride | kSwizzle128} << 32U | (kGroupStride << 16U) + address / 16;
}

/// Sets the registers of each thread of the warpgroup. It waits until others have given up enough.
template <int Count, int AtLaunch>
__device__ void set_registers() {
  if constexpr (Count > AtLaunch) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
  }
}

/// Orders earlier writes to registers before the products that follow.
__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Keeps the compiler from moving work on these values across this point.
template <int Count>
__device__ void pin(float (&values)[Count]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}

__device__ inline void pin(std::uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

/// Waits until at most `Pending` committed groups run. `sums` are those that are then complete.
template <int Pending, class... Sums>
__device__ void wait_for_products(Sums&... sums) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
  (pin(sums), ...);
}

/// Lets products see what this thread has stored to shared memory. A barrier must follow.
__device__ inline void publish_operands() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

#define NEARLIGHT_SUMS_4(i) "+f"(sum[i]), "+f"(sum[(i) + 1]), "+f"(sum[(i) + 2]), "+f"(sum[(i) + 3])
#define NEARLIGHT_SUMS_16(i) \
  NEARLIGHT_SUMS_4(i), NEARLIGHT_SUMS_4((i) + 4), NEARLIGHT_SUMS_4((i) + 8), NEARLIGHT_SUMS_4((i) + 12)
#define NEARLIGHT_FIRST_32                                                                               \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, " \
  "%22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NEARLIGHT_SECOND_32                                                                              \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, " \
  "%52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

/// sum (64×64) = aᵀ b, plus itself if `adds`. Each operand is 16 rows of 64 values.
template <class Half>
__device__ void multiply_down_rows(float (&sum)[32], std::uint64_t a, std::uint64_t b, bool adds) {
#define NEARLIGHT_PRODUCT(type)                                                                          \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %34, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32." type \
               "." type " {" NEARLIGHT_FIRST_32 "}, %32, %33, p, 1, 1, 1, 1; }"                          \
               : NEARLIGHT_SUMS_16(0), NEARLIGHT_SUMS_16(16)                                             \
               : "l"(a), "l"(b), "r"(adds ? 1 : 0))
  if constexpr (std::is_same_v<Half, __half>) {
    NEARLIGHT_PRODUCT("f16");
  } else {
    NEARLIGHT_PRODUCT("bf16");
  }
#undef NEARLIGHT_PRODUCT
}

/// The same in bfloat16 for a b, where `a` is 16 columns of 64 rows.
__device__ inline void multiply(float (&sum)[32], std::uint64_t a, std::uint64_t b, bool adds) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %34, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 "
      "{" NEARLIGHT_FIRST_32 "}, %32, %33, p, 1, 1, 0, 1; }"
      : NEARLIGHT_SUMS_16(0), NEARLIGHT_SUMS_16(16)
      : "l"(a), "l"(b), "r"(adds ? 1 : 0));
}

/// The same with `a` in registers. It always adds.
__device__ inline void multiply(float (&sum)[32], const std::uint32_t (&a)[4], std::uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" NEARLIGHT_FIRST_32
               "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
               : NEARLIGHT_SUMS_16(0), NEARLIGHT_SUMS_16(16)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

/// sum (64×128) = a bᵀ, plus itself if `adds`. `a` is 64×16, and `b` is 16 columns of 128 rows.
template <class Half>
__device__ void multiply_along_rows(float (&sum)[64], const std::uint32_t (&a)[4], std::uint64_t b,
                                    bool adds) {
#define NEARLIGHT_PRODUCT(type)                                                                            \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %69, 0; wgmma.mma_async.sync.aligned.m64n128k16.f32." type  \
               "." type " {" NEARLIGHT_FIRST_32 ", " NEARLIGHT_SECOND_32                                   \
               "}, {%64, %65, %66, %67}, %68, p, 1, 1, 0; }"                                               \
               : NEARLIGHT_SUMS_16(0), NEARLIGHT_SUMS_16(16), NEARLIGHT_SUMS_16(32), NEARLIGHT_SUMS_16(48) \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(adds ? 1 : 0))
  if constexpr (std::is_same_v<Half, __half>) {
    NEARLIGHT_PRODUCT("f16");
  } else {
    NEARLIGHT_PRODUCT("bf16");
  }
#undef NEARLIGHT_PRODUCT
}

#undef NEARLIGHT_SUMS_4
#undef NEARLIGHT_SUMS_16
#undef NEARLIGHT_FIRST_32
#undef NEARLIGHT_SECOND_32

/// Stores four 8×8 matrices of 16-bit values. Lanes 8i to 8i + 7 give the addresses of matrix i's rows.
__device__ inline void store_matrices(std::uint32_t row_address, const std::uint32_t (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

}  // namespace nearlight::ptx
