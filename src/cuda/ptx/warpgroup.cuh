// What surrounds Hopper's asynchronous products, which four warps issue together (sm_90a).
#pragma once

#include <cstdint>

namespace nearlight::ptx {

/// Describes an operand in shared memory whose rows are 128 bytes, swizzled in groups of eight.
__device__ inline std::uint64_t swizzled_operand(std::uint32_t address) {
  constexpr std::uint32_t kGroupStride = 1024 / 16;
  constexpr std::uint32_t kSwizzle128 = 1U << 30U;
  return std::uint64_t{kGroupStride | kSwizzle128} << 32U | (kGroupStride << 16U) + address / 16;
}

/// The same for an operand whose rows are cut into pieces of 128 bytes that lie `panel_bytes` apart.
__device__ inline std::uint64_t swizzled_operand(std::uint32_t address, std::uint32_t panel_bytes) {
  constexpr std::uint32_t kWithinBlock = 0x3ffff;  // the bits above hold the block's rank in its cluster
  return swizzled_operand(0) >> 32U << 32U | (panel_bytes / 16 << 16U) + (address & kWithinBlock) / 16;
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

/// The pointer must be to global memory.
template <class T>
__device__ void pin(T*& pointer) {
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
}

/// Waits until at most `Pending` committed groups run. `sums` are those that are then complete.
template <int Pending, class... Sums>
__device__ void wait_for_products(Sums&... sums) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
  (pin(sums), ...);
}

/// Lets products see what this thread has stored to shared memory. A barrier must follow.
__device__ inline void publish_operands() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// Stores four 8×8 matrices of 16-bit values. Lanes 8i to 8i + 7 give the addresses of matrix i's rows.
__device__ inline void store_matrices(std::uint32_t row_address, const std::uint32_t (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

/// The same for two, transposed.
__device__ inline void store_matrices_transposed(std::uint32_t row_address, std::uint32_t first,
                                                 std::uint32_t second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(row_address),
               "r"(first), "r"(second)
               : "memory");
}

}  // namespace nearlight::ptx
