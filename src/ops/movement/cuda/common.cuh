#pragma once

#include <cstdint>

#include "cuda/launch.cuh"
#include "cuda/ptx/grid_dependency.cuh"
#include "ops/movement/problem.hpp"

namespace nearlight::movement::gpu {

inline constexpr int kThreads = 256;

/// A kernel's first step: the launch of the next one overlaps it, but never its work. Returns the thread's
/// number.
__device__ inline Index begin_kernel() {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  return (Index{blockIdx.x} * kThreads) + threadIdx.x;
}

__device__ inline void report(std::int64_t* fault, Index position) {
  atomicMax(reinterpret_cast<long long*>(fault), position + 1LL);
}

/// The lowest bit that is set here is the alignment of every run.
inline Index address_bits(const Rows& rows) {
  return reinterpret_cast<Index>(rows.data) | rows.row_stride | rows.run_stride;
}

}  // namespace nearlight::movement::gpu
