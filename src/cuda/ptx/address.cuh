#pragma once

#include <cstdint>

namespace nearlight::ptx {

/// Adds to a pointer where the compiler cannot see it. In an unrolled loop it would keep every sum in
/// registers.
template <class T>
__device__ void advance(const T*& pointer, std::int64_t bytes) {
  asm("add.s64 %0, %0, %1;" : "+l"(pointer) : "l"(bytes));
}

}  // namespace nearlight::ptx
