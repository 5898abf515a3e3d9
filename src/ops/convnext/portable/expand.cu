// Z = x̂ W1ᵀ + b1 with the folded layer. The epilogue also sums gelu(Z)² over the block's tokens, from Z as it
// is stored, so that g belongs to the A that later kernels compute.

#include "cuda/ptx/grid_dependency.cuh"
#include "ops/convnext/portable/gelu.cuh"
#include "ops/convnext/portable/sample_product.cuh"

namespace nearlight::convnext::gpu {
namespace {
namespace expand_kernel {

using namespace nearlight::cuda;

// A row for each four lanes, in the place of the product's stages. The padding spreads rows over the banks.
constexpr int kSquareRows = kForwardRows / 2;
using Squares = float[kSquareRows][kProductColumns + 4];

__device__ bool sums_squares(const ForwardCall& call) {
  return call.problem.parameters.has_grn() && !call.plan.spans_samples;
}

template <class T, Gelu Form>
__device__ void store_expanded(const ForwardCall& call, const SampleBlock& block,
                               const SampleProduct<T>& product, Squares& squares) {
  using Product = SampleProduct<T>;
  const int hidden = call.problem.shape.hidden;
#pragma unroll
  for (int group = 0; group < Product::kLaneGroups; ++group) {
    const int k = product.column(group);
    if (k >= hidden) return;
    const Octet bias = load_octet(call.scratch.expand.bias + k);
    const Octet scales = load_octet(call.scratch.square_scales + k);
    Octet sums{};
#pragma unroll
    for (int i = 0; i < Product::kLaneRows; ++i) {
      if (product.row(i) >= block.end_token) continue;
      Octet z = product.result(i, group);
#pragma unroll
      for (int j = 0; j < Octet::kSize; ++j) z[j] += bias[j];
      store_octet(
          static_cast<T*>(call.scratch.expanded) + static_cast<std::int64_t>(product.row(i)) * hidden + k, z);
      if (sums_squares(call)) add_squared_gelu<T, Form>(sums, rounded_to<T>(z), scales);
    }
    store_octet(&squares[thread_index() / 4][Product::tile_column(group)], sums);
  }
}

template <class T>
__global__ void __launch_bounds__(SampleProduct<T>::kThreads, kSampleProductConfig.resident_blocks)
    expand(const __grid_constant__ ForwardCall call) {
  const Shape& shape = call.problem.shape;
  auto& shared = shared_storage<typename SampleProduct<T>::SharedStorage>();
  const SampleBlock block(call, block_index(), shape.hidden);
  SampleProduct<T> product(block.first_token, block.first_column);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  product.multiply(as_operand(call.scratch.normalized, block.end_token, shape.channels),
                   call.scratch.expand.weight, shared);
  __syncthreads();

  auto& squares = reinterpret_cast<Squares&>(shared);
  if (call.problem.gelu == Gelu::tanh) {
    store_expanded<T, Gelu::tanh>(call, block, product, squares);
  } else {
    store_expanded<T, Gelu::erf>(call, block, product, squares);
  }
  if (!sums_squares(call)) return;
  __syncthreads();
  const int k = block.first_column + thread_index();
  if (thread_index() < kProductColumns && k < shape.hidden) {
    call.scratch.square_parts[static_cast<std::int64_t>(block.index) * shape.hidden + k] =
        sum_terms(0, kSquareRows, 1, [&](int row) { return squares[row][thread_index()]; });
  }
}

}  // namespace expand_kernel
}  // namespace

void launch_expand(const ForwardCall& call, StreamView stream) {
  using namespace expand_kernel;
  with_element_type(call.problem.dtype, [&]<class T>(T) {
    launch<expand<T>>(sample_product_launch<T>("expand", call, call.problem.shape.hidden, stream), call);
  });
}

}  // namespace nearlight::convnext::gpu
