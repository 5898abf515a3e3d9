// Programmatic dependent launch. Before sm_90 kernels do not overlap, and these do nothing.
#pragma once

namespace nearlight::ptx {

/// Waits until the previous kernel in the stream has ended and its writes are visible.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// The next kernel may start once every block of this one has called this or ended.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace nearlight::ptx
