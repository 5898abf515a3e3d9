// Sums in a fixed order, so that results repeat bit for bit.
#pragma once

#include "core/host_device.hpp"

namespace nearlight::cuda {

inline constexpr int kWarpSize = 32;

__device__ inline int thread_index() { return static_cast<int>(threadIdx.x); }
__device__ inline int block_index() { return static_cast<int>(blockIdx.x); }
__device__ inline int lane_index() { return thread_index() % kWarpSize; }
__device__ inline int warp_index() { return thread_index() / kWarpSize; }

/// The sum over the lanes that differ from this one in the bits from `First` up to, but without, `End`.
template <int First = 1, int End = kWarpSize>
__device__ float sum_over_lanes(float value) {
#pragma unroll
  for (int distance = First; distance < End; distance *= 2)
    value += __shfl_xor_sync(0xffffffffU, value, distance);
  return value;
}

/// The sum over the block, given to every thread. A kernel may call it again at once.
template <int Threads>
__device__ float sum_over_block(float value) {
  __shared__ float warp_sums[Threads / kWarpSize];
  value = sum_over_lanes(value);
  if (lane_index() == 0) warp_sums[warp_index()] = value;
  __syncthreads();
  float total = 0;
#pragma unroll
  for (const float warp_sum : warp_sums) total += warp_sum;
  __syncthreads();
  return total;
}

/// The sum of term(first), term(first + step), … below `end`, with eight loads in flight.
template <class Term>
__device__ float sum_terms(int first, int end, int step, const Term& term) {
  constexpr int kBatch = 8;
  float total = 0;
  for (int start = first; start < end; start += kBatch * step) {
    float terms[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) terms[i] = start + i * step < end ? term(start + i * step) : 0.0F;
    total +=
        ((terms[0] + terms[1]) + (terms[2] + terms[3])) + ((terms[4] + terms[5]) + (terms[6] + terms[7]));
  }
  return total;
}

__device__ inline float load_or_one(const float* values, int index = 0) {
  return values == nullptr ? 1.0F : __ldcg(values + index);
}

/// result[c] = factor · Σ_r row_weights[r] · row_scales[r] · values[r, c], for blocks of a kernel that has
/// other work too.
struct ColumnSum {
  const float* values = nullptr;
  int rows = 0;
  int columns = 0;
  float* result = nullptr;
  // Null stands for ones.
  const float* factor = nullptr;
  const float* row_weights = nullptr;
  const float* row_scales = nullptr;

  // A tall matrix is shared among more blocks, with one 32-byte sector a row each.
  [[nodiscard]] __host__ __device__ int columns_per_block() const { return rows > 128 ? 8 : 32; }
  [[nodiscard]] __host__ __device__ int blocks() const { return ceil_div(columns, columns_per_block()); }

  template <int Threads>
  __device__ void run(int block) const {
    __shared__ float parts[Threads];
    const int width = columns_per_block();
    const int column = block * width + thread_index() % width;
    parts[thread_index()] =
        sum_terms(thread_index() / width, column < columns ? rows : 0, Threads / width, [&](int row) {
          return __ldcg(values + static_cast<std::int64_t>(row) * columns + column) *
                 load_or_one(row_weights, row) * load_or_one(row_scales, row);
        });
    __syncthreads();
    if (thread_index() < width && column < columns) {
      result[column] = load_or_one(factor) *
                       sum_terms(thread_index(), Threads, width, [&](int part) { return parts[part]; });
    }
  }
};

}  // namespace nearlight::cuda
