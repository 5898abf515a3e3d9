// Turns dy, x̂ and both weights into tensor-core operands, whatever their layout, so that the products need
// only one. A block converts a 64×64 tile; an NCHW tile is transposed through shared memory. The first B
// blocks compute m and κ, and the next ones 16 hidden channels each of Vᵀ.

#include <cfloat>

#include "cuda/launch.cuh"
#include "cuda/operand.cuh"
#include "cuda/ptx/grid_dependency.cuh"
#include "cuda/reduce.cuh"
#include "ops/convnext/portable/backward_steps.hpp"
#include "ops/convnext/portable/centred_weight.cuh"
#include "ops/convnext/portable/response.cuh"

namespace nearlight::convnext::gpu {
namespace {
namespace prepare_kernel {

using namespace nearlight::cuda;

constexpr int kThreads = 256;
constexpr int kOctetsAcross = kConvertTile / Octet::kSize;
constexpr int kRowsPerPass = kThreads / kOctetsAcross;
constexpr int kPasses = kConvertTile / kRowsPerPass;
constexpr int kCentredRows = 2 * Octet::kSize;  // a whole sector of each row of Vᵀ

// A weight to be transposed is an NCHW image of one sample.
struct Conversion {
  const void* source = nullptr;
  DType dtype = DType::f32;
  Layout layout = Layout::nchw;
  int sample_rows = 0;
  OperandMatrix result{};
  SampleScale scale{};
  const float* layer_scale = nullptr;  // on the columns, less the gain
  float* column_sums = nullptr;        // [row tiles, columns], or null

  [[nodiscard]] __host__ __device__ bool in_place() const { return source == result.data; }
  [[nodiscard]] __host__ __device__ int column_tiles() const {
    return ceil_div(result.columns, kConvertTile);
  }
  [[nodiscard]] __host__ __device__ int blocks() const {
    return in_place() && column_sums == nullptr ? 0 : ceil_div(result.rows, kConvertTile) * column_tiles();
  }
};

struct Conversions {
  Conversion list[3];
};

struct SharedStorage {
  float tile[kConvertTile][kConvertTile + 1];  // [column][row]
  float warp_sums[kThreads / kWarpSize][kConvertTile];
};

template <class Source>
__device__ void stage_transposed(const Conversion& job, int first_row, int first_column,
                                 SharedStorage& shared) {
  constexpr int kColumnsPerPass = kThreads / kConvertTile;
  const int tile_row = thread_index() % kConvertTile;
  const int tile_column = thread_index() / kConvertTile;
  const int row = first_row + tile_row;
  const std::int64_t plane =
      static_cast<std::int64_t>(row / job.sample_rows) * job.result.columns + first_column + tile_column;
  const Source* from =
      static_cast<const Source*>(job.source) + plane * job.sample_rows + row % job.sample_rows;
  const int columns_left = row < job.result.rows ? job.result.columns - first_column - tile_column : 0;
  float values[kConvertTile / kColumnsPerPass];
#pragma unroll
  for (int column = 0; column < kConvertTile; column += kColumnsPerPass) {
    values[column / kColumnsPerPass] =
        column < columns_left ? static_cast<float>(from[static_cast<std::int64_t>(column) * job.sample_rows])
                              : 0.0F;
  }
#pragma unroll
  for (int column = 0; column < kConvertTile; column += kColumnsPerPass) {
    shared.tile[tile_column + column][tile_row] = values[column / kColumnsPerPass];
  }
}

__device__ void store_column_sums(const Conversion& job, int row_tile, int first_column, const Octet& sums,
                                  SharedStorage& shared) {
#pragma unroll
  for (int i = 0; i < Octet::kSize; ++i) {
    const float sum = sum_over_lanes<kOctetsAcross>(sums[i]);
    if (lane_index() < kOctetsAcross) shared.warp_sums[warp_index()][lane_index() * Octet::kSize + i] = sum;
  }
  __syncthreads();
  const int column = first_column + thread_index();
  if (thread_index() < kConvertTile && column < job.result.columns) {
    job.column_sums[static_cast<std::int64_t>(row_tile) * job.result.columns + column] = sum_terms(
        0, kThreads / kWarpSize, 1, [&](int warp) { return shared.warp_sums[warp][thread_index()]; });
  }
}

// Every thread of the block calls it.
__device__ float gain_of(const float* layer_scale, int channels) {
  const float squares = sum_over_block<kThreads>(
      sum_terms(thread_index(), channels, kThreads, [&](int c) { return layer_scale[c] * layer_scale[c]; }));
  const float gain = sqrtf(squares / static_cast<float>(channels));
  return gain > 0 && gain <= FLT_MAX ? gain : 1.0F;
}

__device__ void apply_layer_scale(const Conversion& job, int column, Octet (&values)[kPasses]) {
  const float gain = gain_of(job.layer_scale, job.result.columns);
  const Octet scale = load_unaligned_octet(job.layer_scale + min(column, job.result.columns - Octet::kSize));
#pragma unroll
  for (Octet& row : values) {
#pragma unroll
    for (int i = 0; i < Octet::kSize; ++i) row[i] *= scale[i] / gain;
  }
}

template <class T, class Source>
__device__ void convert_tile(const Conversion& job, int block, SharedStorage& shared) {
  const int row_tile = block / job.column_tiles();
  const int first_row = row_tile * kConvertTile;
  const int first_column = block % job.column_tiles() * kConvertTile;
  const int tile_row = thread_index() / kOctetsAcross;
  const int tile_column = thread_index() % kOctetsAcross * Octet::kSize;
  const int column = first_column + tile_column;
  const int rows_left = column < job.result.columns ? job.result.rows - first_row - tile_row : 0;

  Octet values[kPasses] = {};
  float scales[kPasses] = {};
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    if (pass * kRowsPerPass >= rows_left) continue;
    const int row = first_row + tile_row + pass * kRowsPerPass;
    scales[pass] = job.scale(row / job.sample_rows);
    if (job.layout == Layout::nhwc) {
      values[pass] = load_octet(static_cast<const Source*>(job.source) +
                                static_cast<std::int64_t>(row) * job.result.columns + column);
    }
  }
  if (job.layout == Layout::nchw) {
    stage_transposed<Source>(job, first_row, first_column, shared);
    __syncthreads();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
      for (int i = 0; i < Octet::kSize; ++i)
        values[pass][i] = shared.tile[tile_column + i][tile_row + pass * kRowsPerPass];
    }
  }

  if (job.layer_scale != nullptr) apply_layer_scale(job, column, values);

  Octet sums{};
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    if (pass * kRowsPerPass >= rows_left) continue;
#pragma unroll
    for (int i = 0; i < Octet::kSize; ++i) {
      values[pass][i] *= scales[pass];
      sums[i] += values[pass][i];
    }
    if (!job.in_place())
      store_any_operand<T>(job.result, first_row + tile_row + pass * kRowsPerPass, column, values[pass]);
  }
  if (job.column_sums != nullptr) store_column_sums(job, row_tile, first_column, sums, shared);
}

__device__ void prepare_sample(const BackwardCall& call, int sample) {
  const BackwardProblem& problem = call.problem;
  const std::int64_t first = static_cast<std::int64_t>(sample) * problem.shape.hidden;
  float* response = call.scratch.response + first;
  const float m = compute_response<kThreads>(
      problem, response, [&](int k) { return load_unaligned_octet(problem.global_norm + first + k); },
      [&](int k, const Octet& values) { store_octet(response + k, values); });
  if (thread_index() == 0) call.scratch.mean_norm[sample] = m;
  if (thread_index() == 0 && call.scratch.sample_peaks != nullptr) call.scratch.sample_peaks[sample] = 0;
  if (sample == 0 && call.scratch.gain != nullptr) {
    const float gain = gain_of(problem.parameters.layer_scale, problem.shape.channels);
    if (thread_index() == 0) *call.scratch.gain = gain;
  }
}

__host__ __device__ int centring_blocks(const Shape& shape) { return ceil_div(shape.hidden, kCentredRows); }

// Every lane of a warp calls it.
__device__ void fold_expand_bias(const BackwardCall& call, int k) {
  const ParameterPointers<const float>& parameters = call.problem.parameters;
  const int channels = call.problem.shape.channels;
  const float shift = sum_over_lanes(sum_terms<4>(lane_index(), channels, kWarpSize, [&](int c) {
    return parameters.expand_weight[k * channels + c] * parameters.norm_bias[c];
  }));
  if (lane_index() == 0) call.scratch.folded_expand_bias[k] = parameters.expand_bias[k] + shift;
}

template <class T>
__device__ void centre_expand_weight(const BackwardCall& call, int block) {
  __shared__ float means[kCentredRows];
  const Shape& shape = call.problem.shape;
  const ParameterPointers<const float>& parameters = call.problem.parameters;
  for (int row = warp_index(); row < kCentredRows; row += kThreads / kWarpSize) {
    const int k = min(block * kCentredRows + row, shape.hidden - 1);
    const float mean = expand_row_mean(call.problem, k);
    if (lane_index() == 0) means[row] = mean;
    if (!kIsFloat<T> && call.scratch.folded_expand_bias != nullptr) fold_expand_bias(call, k);
  }
  __syncthreads();
  const int first_row = thread_index() % 2 * Octet::kSize;
  const int k = block * kCentredRows + first_row;
  if (k >= shape.hidden) return;
  const float* __restrict__ rows = parameters.expand_weight + static_cast<std::int64_t>(k) * shape.channels;
#pragma unroll 2
  for (int c = thread_index() / 2; c < shape.channels; c += kThreads / 2) {
    const float scale = __ldg(parameters.norm_weight + c);
    Octet values;
#pragma unroll
    for (int i = 0; i < Octet::kSize; ++i)
      values[i] = fmaf(__ldg(rows + i * shape.channels + c), scale, -means[first_row + i]);
    store_any_operand<T>(call.scratch.expand_weight_t, c, k, values);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    prepare(const __grid_constant__ BackwardCall call, const __grid_constant__ Conversions conversions) {
  __shared__ SharedStorage shared;
  ptx::let_next_kernel_start();
  int block = block_index() - call.problem.shape.batch;
  if (block < 0) {
    prepare_sample(call, block_index());
    return;
  }
  if (block < centring_blocks(call.problem.shape)) {
    centre_expand_weight<T>(call, block);
    return;
  }
  block -= centring_blocks(call.problem.shape);
  const Conversion* job = conversions.list;
  for (; block >= job->blocks(); ++job) block -= job->blocks();
  if (kIsFloat<T> || job->dtype == DType::f32) {
    convert_tile<T, float>(*job, block, shared);
  } else {
    convert_tile<T, T>(*job, block, shared);
  }
}

Conversion of_image(const Image& image, const Shape& shape, const OperandMatrix& result) {
  return {.source = image.data,
          .dtype = image.dtype,
          .layout = image.layout,
          .sample_rows = shape.sample_tokens(),
          .result = result};
}

Conversion of_weight(const float* weight, const OperandMatrix& transposed, const float* layer_scale) {
  return {weight, DType::f32, Layout::nchw, transposed.rows, transposed, {}, layer_scale};
}

}  // namespace prepare_kernel
}  // namespace

void launch_prepare(const BackwardCall& call, StreamView stream) {
  using namespace prepare_kernel;
  const BackwardProblem& problem = call.problem;
  Conversion grad_branch = of_image(problem.grad_y, problem.shape, call.scratch.grad_branch);
  grad_branch.scale = problem.sample_scale;
  if (call.plan.products != Products::wgmma) {
    if (problem.wants_parameters()) grad_branch.column_sums = call.scratch.project_bias.values;
  } else if (problem.grad_y.layout == Layout::nhwc) {
    grad_branch = {};  // the kernel of that name reads dy itself
  }
  // G comes last: the next kernel reads it, and may find it in L2.
  const Conversions conversions{{of_weight(problem.parameters.project_weight, call.scratch.project_weight_t,
                                           problem.parameters.layer_scale),
                                 of_image(problem.normalized, problem.shape, call.scratch.normalized),
                                 grad_branch}};
  std::int64_t blocks = problem.shape.batch + centring_blocks(problem.shape);
  for (const Conversion& conversion : conversions.list) blocks += conversion.blocks();
  with_element_type(problem.dtype, [&]<class T>(T) {
    launch<prepare<T>>({"prepare", stream, blocks, kThreads, 0, Start::after_previous}, call, conversions);
  });
}

}  // namespace nearlight::convnext::gpu
