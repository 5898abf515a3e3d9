// One launch's matrices, equal or from a table, and how the launches of a ragged batch overlap.
#pragma once

#include <cstdint>

#include "cuda/launch.cuh"
#include "cuda/ptx/grid_dependency.cuh"
#include "ops/linalg/problem.hpp"

namespace nearlight::linalg::small {

template <class Equal>
struct Batch {
  using Item = decltype(Equal::first);

  Equal equal{};  ///< with a table, only its count matters
  const Item* table = nullptr;
  /// A call's first launch waits for the caller's work. The others are independent of it, and run beside it.
  cuda::Start start = cuda::Start::after_previous;
  bool has_successor = false;

  /// The launch for `groups[index]`.
  template <class Groups>
  static Batch of_group(const Groups& groups, std::size_t index, const Item* table) {
    return {.equal = {.count = groups[index].count},
            .table = table + groups[index].first,
            .start = index == 0 ? cuda::Start::after_previous : cuda::Start::early,
            .has_successor = index + 1 < groups.size()};
  }

  __device__ Item operator[](std::int64_t index) const {
    return table == nullptr ? nth(equal, index) : table[index];
  }

  __device__ void begin() const {
    if (has_successor) ptx::let_next_kernel_start();
  }

  /// The end of the call's last launch must mean the end of all.
  __device__ void end() const {
    if (start == cuda::Start::early && blockIdx.x == 0 && threadIdx.x == 0) ptx::wait_for_previous_kernel();
  }
};

__device__ inline std::int64_t offset_of(const Placement& placement, int row, int column) {
  return placement.offset + row * placement.row_stride + column * placement.column_stride;
}

__device__ inline bool is_column_major(const Placement& placement) {
  return llabs(placement.row_stride) <= llabs(placement.column_stride);
}

}  // namespace nearlight::linalg::small
