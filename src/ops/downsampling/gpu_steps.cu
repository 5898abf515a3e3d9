// Each kernel starts early and waits at once, which hides its launch.

#include <algorithm>

#include "cuda/element.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/grid_dependency.cuh"
#include "cuda/reduce.cuh"
#include "ops/downsampling/steps.hpp"

namespace nearlight::downsampling::gpu {
namespace {
namespace step_kernels {

using namespace nearlight::cuda;

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kPatchesInFlight = 8;
constexpr int kSumOctets = ColumnParts::kColumns / Octet::kSize;
constexpr int kSumRows = kThreads / kSumOctets;

struct Numbers {
  __device__ static float load(const Strided& from, std::int64_t at) {
    float value = 0;
    with_element_type(from.dtype, [&]<class T>(T) { value = static_cast<const T*>(from.data)[at]; });
    return value;
  }

  __device__ static void store(const Strided& to, std::int64_t at, float value) {
    with_element_type(to.dtype, [&]<class T>(T) { static_cast<T*>(to.data)[at] = static_cast<T>(value); });
  }
};

// `lanes` neighbouring threads share a patch, and each takes the same columns of several patches.
template <bool WritesImage>
__global__ void __launch_bounds__(kThreads) copy_patches(const __grid_constant__ PatchCopy step, int lanes) {
  ptx::wait_for_previous_kernel();
  const int at_once = static_cast<int>(blockDim.x) / lanes;
  const int first_row = block_index() * at_once * kPatchesInFlight + thread_index() / lanes;
  const Strided& from = WritesImage ? step.matrix : step.image;
  const Strided& to = WritesImage ? step.image : step.matrix;
#pragma unroll 1
  for (int column = thread_index() % lanes; column < step.patch.depth(); column += lanes) {
    const std::int64_t in_patch = step.patch.offset(step.image, column);
    const auto offset = [&](int i, bool in_image) {
      const int row = min(first_row + i * at_once, step.count - 1);
      return in_image ? step.start_in_image(row) + in_patch : std::int64_t{row} * step.patch.depth() + column;
    };
    float values[kPatchesInFlight];
    with_element_type(from.dtype, [&]<class T>(T) {
#pragma unroll
      for (int i = 0; i < kPatchesInFlight; ++i)
        values[i] = static_cast<const T*>(from.data)[offset(i, !WritesImage)];
    });
    with_element_type(to.dtype, [&]<class T>(T) {
#pragma unroll
      for (int i = 0; i < kPatchesInFlight; ++i) {
        if (first_row + i * at_once < step.count)
          static_cast<T*>(to.data)[offset(i, WritesImage)] = static_cast<T>(values[i]);
      }
    });
  }
}

// A block takes one row of the weight, here and in `unfold_weight`.
__global__ void __launch_bounds__(kThreads) fold_weight(const __grid_constant__ Fold step) {
  ptx::wait_for_previous_kernel();
  const float shifted =
      sum_over_block<kThreads>(step.write_row<Numbers>(block_index(), thread_index(), kThreads));
  if (thread_index() == 0) step.write_bias<Numbers>(block_index(), shifted);
}

template <class T>
__device__ Octet sum_of_rows(const ColumnParts& step, int part, int first_column) {
  const int first_row = part * kSumRows + thread_index() / kSumOctets;
  const int row_step = step.count * kSumRows;
  const T* columns = static_cast<const T*>(step.matrix.data) + first_column;
  Octet sums{};
  if (step.columns % Octet::kSize == 0 && first_column < step.columns) {
#pragma unroll 4
    for (int row = first_row; row < step.rows; row += row_step) {
      const Octet values = load_octet(columns + std::int64_t{row} * step.columns);
#pragma unroll
      for (int i = 0; i < Octet::kSize; ++i) sums[i] += values[i];
    }
    return sums;
  }
#pragma unroll 1
  for (int row = first_row; row < step.rows && first_column < step.columns; row += row_step) {
#pragma unroll
    for (int i = 0; i < Octet::kSize; ++i) {
      if (first_column + i < step.columns)
        sums[i] += static_cast<float>(columns[std::int64_t{row} * step.columns + i]);
    }
  }
  return sums;
}

template <class T>
__global__ void __launch_bounds__(kThreads) column_parts(const __grid_constant__ ColumnParts step) {
  __shared__ float warp_sums[kWarps][ColumnParts::kColumns];
  ptx::wait_for_previous_kernel();
  const int groups = ceil_div(step.columns, ColumnParts::kColumns);
  const int part = block_index() / groups;
  const int first = block_index() % groups * ColumnParts::kColumns;
  const int own = thread_index() % kSumOctets * Octet::kSize;
  const Octet sums = sum_of_rows<T>(step, part, first + own);
#pragma unroll
  for (int i = 0; i < Octet::kSize; ++i) {
    const float sum = sum_over_lanes<kSumOctets>(sums[i]);
    if (lane_index() < kSumOctets) warp_sums[warp_index()][own + i] = sum;
  }
  __syncthreads();
  if (thread_index() >= min(ColumnParts::kColumns, step.columns - first)) return;
  step.values[part * step.columns + first + thread_index()] =
      sum_terms(0, kWarps, 1, [&](int warp) { return warp_sums[warp][thread_index()]; });
}

__global__ void __launch_bounds__(kThreads) unfold_weight(const __grid_constant__ Unfold step) {
  ptx::wait_for_previous_kernel();
  const int row = block_index();
  const ColumnParts& parts = step.bias_parts;
  const float bias =
      sum_over_block<kThreads>(sum_terms<2>(thread_index(), parts.count, kThreads, [&](int part) {
        return parts.values[part * step.outputs + row];
      }));
  if (thread_index() == 0 && parts.count > 0) step.grad_bias[row] = bias;
  step.write_row<Numbers>(row, thread_index(), kThreads, bias);
}

}  // namespace step_kernels
}  // namespace

void run(const PatchCopy& step, const Context& context) {
  using namespace step_kernels;
  if (step.count == 0) return;
  const int lanes = std::min(step.patch.depth(), kThreads);
  const int at_once = kThreads / lanes;
  const Launch how{"copy_patches", context.stream, ceil_div(step.count, at_once * kPatchesInFlight),
                   at_once * lanes};
  if (step.writes_image) {
    launch<copy_patches<true>>(how, step, lanes);
  } else {
    launch<copy_patches<false>>(how, step, lanes);
  }
}

void run(const Fold& step, const Context& context) {
  using namespace step_kernels;
  launch<fold_weight>({"fold_weight", context.stream, step.outputs, kThreads}, step);
}

void run(const ColumnParts& step, const Context& context) {
  using namespace step_kernels;
  const int blocks = step.count * ceil_div(step.columns, ColumnParts::kColumns);
  with_element_type(step.matrix.dtype, [&]<class T>(T) {
    launch<column_parts<T>>({"column_parts", context.stream, blocks, kThreads}, step);
  });
}

void run(const Unfold& step, const Context& context) {
  using namespace step_kernels;
  launch<unfold_weight>({"unfold_weight", context.stream, step.outputs, kThreads}, step);
}

}  // namespace nearlight::downsampling::gpu
