#pragma once

#include <cuda_runtime.h>

namespace nearlight::ptx {

/// The compiler cannot lift what follows from it out of a loop, where addresses would crowd out the sums.
__device__ inline int fresh_thread_index() {
  unsigned index = 0;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < 1024);
  return static_cast<int>(index);
}

}  // namespace nearlight::ptx
