// A plain float32 product on the ordinary cores. A block takes a 64×64 tile of the result over one range of
// the depth, and a thread 4×4 of that. Several ranges leave their sums in the workspace, for a second kernel.

#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/library_product.hpp"
#include "cuda/reduce.cuh"

namespace nearlight::cuda {
namespace {

constexpr int kTile = 64;
constexpr int kAcross = 16;
constexpr int kOwn = kTile / kAcross;
constexpr int kThreads = kAcross * kAcross;
constexpr int kStepDepth = 32;
constexpr int kLeastRangeDepth = 512;
constexpr std::int64_t kMostRanges = 1024;

using Stage = float[kStepDepth][kTile + 1];

struct Operand {
  const float* data;
  int extent;  // its rows or columns of the result
  int first;
};

// Neighbouring threads read neighbouring addresses.
__device__ void load_stage(Stage& stage, const Operand& operand, const LibraryProduct& product,
                           int first_depth) {
  const bool along_rows = product.order == Depth::along_rows;
  for (int i = thread_index(); i < kStepDepth * kTile; i += kThreads) {
    const int step = along_rows ? i % kStepDepth : i / kTile;
    const int place = along_rows ? i / kStepDepth : i % kTile;
    const std::int64_t depth = std::int64_t{first_depth} + step;
    const std::int64_t index = std::int64_t{operand.first} + place;
    const std::int64_t offset = along_rows ? index * product.depth + depth : depth * operand.extent + index;
    stage[step][place] = depth < product.depth && index < operand.extent ? operand.data[offset] : 0.0F;
  }
}

// A step's terms are added up on their own, which keeps a long sum accurate.
__device__ void add_step(float (&sums)[kOwn * kOwn], const Stage& left, const Stage& right) {
  float step_sums[kOwn * kOwn] = {};
#pragma unroll 4
  for (int step = 0; step < kStepDepth; ++step) {
#pragma unroll
    for (int i = 0; i < kOwn * kOwn; ++i) {
      step_sums[i] = fmaf(left[step][thread_index() / kAcross + i / kOwn * kAcross],
                          right[step][thread_index() % kAcross + i % kOwn * kAcross], step_sums[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < kOwn * kOwn; ++i) sums[i] += step_sums[i];
}

__host__ __device__ int tiles_of(const LibraryProduct& product) {
  return ceil_div(product.rows, kTile) * ceil_div(product.columns, kTile);
}

__global__ void __launch_bounds__(kThreads)
    float_product(const LibraryProduct product, int range_steps, float* parts) {
  __shared__ Stage stages[2];
  const int range = block_index() / tiles_of(product);
  const int tile = block_index() % tiles_of(product);
  const int column_tiles = ceil_div(product.columns, kTile);
  const Operand left{static_cast<const float*>(product.left), product.rows, tile / column_tiles * kTile};
  const Operand right{static_cast<const float*>(product.right), product.columns, tile % column_tiles * kTile};
  float sums[kOwn * kOwn] = {};
  const int end_step = min((range + 1) * range_steps, ceil_div(product.depth, kStepDepth));
  for (int step = range * range_steps; step < end_step; ++step) {
    load_stage(stages[0], left, product, step * kStepDepth);
    load_stage(stages[1], right, product, step * kStepDepth);
    __syncthreads();
    add_step(sums, stages[0], stages[1]);
    __syncthreads();
  }
  float* result = parts + std::int64_t{range} * product.rows * product.columns;
#pragma unroll
  for (int i = 0; i < kOwn * kOwn; ++i) {
    const int row = left.first + thread_index() / kAcross + i / kOwn * kAcross;
    const int column = right.first + thread_index() % kAcross + i % kOwn * kAcross;
    if (row >= product.rows || column >= product.columns) continue;
    const std::int64_t offset = std::int64_t{row} * product.columns + column;
    if (range == 0 && product.bias != nullptr) sums[i] += static_cast<const float*>(product.bias)[column];
    if (range == 0 && product.addend != nullptr) sums[i] += static_cast<const float*>(product.addend)[offset];
    result[offset] = sums[i];
  }
}

__global__ void __launch_bounds__(kThreads) add_ranges(const ColumnSum sum) {
  sum.run<kThreads>(block_index());
}

}  // namespace

void run_in_floats(const LibraryProduct& product, const Context& context) {
  const std::int64_t entries = std::int64_t{product.rows} * product.columns;
  const std::int64_t room = static_cast<std::int64_t>(context.workspace_bytes / sizeof(float)) / entries;
  const int steps = ceil_div(product.depth, kStepDepth);
  const int range_steps = std::max(ceil_div(steps, std::clamp<std::int64_t>(room, 1, kMostRanges)),
                                   kLeastRangeDepth / kStepDepth);
  const int ranges = ceil_div(steps, range_steps);
  auto* parts = static_cast<float*>(ranges == 1 ? product.result : context.workspace);
  launch<float_product>({"float_product", context.stream, std::int64_t{ranges} * tiles_of(product), kThreads,
                         0, Start::after_previous},
                        product, range_steps, parts);
  if (ranges > 1) add_parts(product, parts, ranges, context.stream);
}

void add_parts(const LibraryProduct& product, const float* parts, int ranges, StreamView stream) {
  const ColumnSum sum{parts, ranges, product.rows * product.columns, static_cast<float*>(product.result)};
  launch<add_ranges>({"add_ranges", stream, sum.blocks(), kThreads, 0, Start::after_previous}, sum);
}

}  // namespace nearlight::cuda
