// Adds up every partial sum in a fixed order, and completes the weights' gradients:
//   dW2 = Σ P·κ + db2 ⊗ β,   dW1 = Q·wl + db1 ⊗ bl,   dβ = db2 W2.
// A block's tile of Q also gives its parts of dwl = Σ_k Q·W1 and dbl = db1 W1.

#include "cuda/launch.cuh"
#include "cuda/ptx/grid_dependency.cuh"
#include "cuda/reduce.cuh"
#include "ops/convnext/portable/backward_steps.hpp"
#include "ops/convnext/portable/float_octets.cuh"

namespace nearlight::convnext::gpu {
namespace {
namespace finish_kernel {

using namespace nearlight::cuda;

constexpr int kThreads = 256;
constexpr int kVector = Octet::kSize;
constexpr int kTileLanes = kThreads / kFinishRows;
constexpr int kTileColumns = kTileLanes * kVector;

// The tall ones come first, since they take longest, and the depthwise ones last, since they wait.
struct ColumnSums {
  static constexpr int kCount = 5;
  static constexpr int kFirstDepthwise = 3;
  ColumnSum list[kCount];
};

// There are as many tiles of Q as this, and no more runs of dW2.
__host__ __device__ int blocks_per_weight(const Shape& shape) {
  return ceil_div(shape.hidden, kFinishRows) * ceil_div(shape.channels, kTileColumns);
}

__device__ Octet weight_sum(const Shape& shape, const Parts& parts, int index) {
  return sum_octets<4>(parts.values + index, std::int64_t{shape.channels} * shape.hidden, parts.count);
}

// `entry` also knows a bias that was not given.
template <class Entry>
__device__ Octet load_bias(const float* given, int first, const Entry& entry) {
  if (given != nullptr) return load_unaligned_octet(given + first);
  Octet bias;
#pragma unroll
  for (int i = 0; i < kVector; ++i) bias[i] = entry(first + i);
  return bias;
}

__device__ void finish_project_weight(const BackwardCall& call, int block) {
  const BackwardProblem& problem = call.problem;
  const int index = (block * kThreads + thread_index()) * kVector;
  if (index >= problem.shape.channels * problem.shape.hidden) return;
  const float bias = __ldcg(problem.grad.project_bias + index / problem.shape.hidden);
  const Octet shifts = load_bias(problem.parameters.grn_bias, index % problem.shape.hidden,
                                 [&](int k) { return problem.grn_bias(k); });
  Octet sums = weight_sum(problem.shape, call.scratch.project_weight, index);
#pragma unroll
  for (int i = 0; i < kVector; ++i) sums[i] = fmaf(bias, shifts[i], sums[i]);
  store_unaligned_octet(problem.grad.project_weight + index, sums);
}

// Stores eight entries of dW1. Their terms of dwl, then of dbl, go to `terms`.
__device__ void finish_expand_vector(const BackwardCall& call, int k, int c, float (&terms)[2 * kVector]) {
  const BackwardProblem& problem = call.problem;
  const int index = k * problem.shape.channels + c;
  const Octet weights = load_unaligned_octet(problem.parameters.expand_weight + index);
  Octet sums = weight_sum(problem.shape, call.scratch.expand_weight, index);
  const Octet scales = load_unaligned_octet(problem.parameters.norm_weight + c);
  const Octet shifts =
      load_bias(problem.parameters.norm_bias, c, [&](int each) { return problem.norm_bias(each); });
  const float gain = load_or_one(call.scratch.gain);
  const float* bias_parts = call.scratch.expand_bias.values + k;
  const float bias = sum_terms(0, call.scratch.expand_bias.count, 1,
                               [&](int part) { return __ldcg(bias_parts + part * problem.shape.hidden); });
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    terms[i] = sums[i] * weights[i];
    terms[kVector + i] = bias * weights[i];
    sums[i] = gain * fmaf(bias, shifts[i], sums[i] * scales[i]);
  }
  store_unaligned_octet(problem.grad.expand_weight + index, sums);
}

__device__ void finish_expand_weight(const BackwardCall& call, int block) {
  __shared__ float rows[kFinishRows][2 * kTileColumns + 1];
  const Shape& shape = call.problem.shape;
  const int row_tile = block / ceil_div(shape.channels, kTileColumns);
  const int first_channel = block % ceil_div(shape.channels, kTileColumns) * kTileColumns;
  const int row = thread_index() / kTileLanes;
  const int column = thread_index() % kTileLanes * kVector;
  const int k = row_tile * kFinishRows + row;
  float terms[2 * kVector] = {};
  if (k < shape.hidden && first_channel + column < shape.channels)
    finish_expand_vector(call, k, first_channel + column, terms);
#pragma unroll
  for (int i = 0; i < 2 * kVector; ++i)
    rows[row][i / kVector * kTileColumns + column + i % kVector] = terms[i];
  __syncthreads();
  const int c = first_channel + thread_index() % kTileColumns;
  if (thread_index() >= 2 * kTileColumns || c >= shape.channels) return;
  const Parts& parts = thread_index() < kTileColumns ? call.scratch.norm_weight : call.scratch.norm_bias;
  parts.values[row_tile * shape.channels + c] =
      sum_terms(0, kFinishRows, 1, [&](int each) { return rows[each][thread_index()]; });
}

__global__ void __launch_bounds__(kThreads, 4)
    finish(const __grid_constant__ BackwardCall call, const __grid_constant__ ColumnSums sums) {
  ptx::let_next_kernel_start();
  int block = block_index();
  for (int job = 0; job < ColumnSums::kCount; ++job) {
    if (job == ColumnSums::kFirstDepthwise) {
      if (block < 2 * blocks_per_weight(call.problem.shape)) {
        return block % 2 == 0 ? finish_project_weight(call, block / 2)
                              : finish_expand_weight(call, block / 2);
      }
      block -= 2 * blocks_per_weight(call.problem.shape);
      ptx::wait_for_previous_kernel();
    }
    if (block < sums.list[job].blocks()) {
      sums.list[job].run<kThreads>(block);
      return;
    }
    block -= sums.list[job].blocks();
  }
}

}  // namespace finish_kernel
}  // namespace

void launch_finish(const BackwardCall& call, StreamView stream) {
  using namespace finish_kernel;
  const BackwardScratch& scratch = call.scratch;
  const ParameterPointers<float>& grad = call.problem.grad;
  const int c = call.problem.shape.channels;
  const int k = call.problem.shape.hidden;
  const auto sum_of = [&](const Parts& parts, int size, float* result) {
    return ColumnSum{parts.values, parts.count, size, result, scratch.gain};
  };
  const int grn_width = grad.has_grn() ? k : 0;
  const int filters = call.problem.wants_filter() ? c : 0;
  const ColumnSums sums{{
      sum_of(scratch.expand_bias, k, grad.expand_bias),
      sum_of(scratch.grn_weight, grn_width, grad.grn_weight),
      {.values = call.problem.parameters.project_weight,
       .rows = c,
       .columns = grn_width,
       .result = grad.grn_bias,
       .factor = nullptr,
       .row_weights = grad.project_bias,
       .row_scales = call.problem.parameters.layer_scale},
      sum_of(scratch.dwconv_weight, filters * call.problem.shape.filter.taps(), grad.dwconv_weight),
      sum_of(scratch.dwconv_bias, filters, grad.dwconv_bias),
  }};
  int blocks = 2 * blocks_per_weight(call.problem.shape);
  for (const ColumnSum& sum : sums.list) blocks += sum.blocks();
  // Without the depthwise sums no block would wait, and there may be no depthwise kernel to lean on.
  launch<finish>({"finish", stream, blocks, kThreads, 0, filters > 0 ? Start::early : Start::after_previous},
                 call, sums);
}

}  // namespace nearlight::convnext::gpu
