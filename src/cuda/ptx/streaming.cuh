#pragma once

#include <cstdint>

namespace nearlight::ptx {

/// As copy_async_16, for memory that is read from end to end: L2 fetches all 256 bytes around it.
__device__ inline void copy_async_16_ahead(std::uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

}  // namespace nearlight::ptx
