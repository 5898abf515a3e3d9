// y = x + scale · ((gelu(Z)·κ) W2ᵀ + b2) with the folded layer. GELU and κ are the product's prologue.

#include "cuda/ptx/grid_dependency.cuh"
#include "ops/convnext/portable/gelu.cuh"
#include "ops/convnext/portable/residual.cuh"
#include "ops/convnext/portable/sample_product.cuh"

namespace nearlight::convnext::gpu {
namespace {
namespace project_kernel {

using namespace nearlight::cuda;

template <class T, class Residual>
__device__ void store_tile(const ForwardCall& call, const SampleBlock& block,
                           const SampleProduct<T>& product) {
  using Product = SampleProduct<T>;
#pragma unroll
  for (int i = 0; i < Product::kLaneRows; ++i) {
    if (product.row(i) >= block.end_token) return;
    const int sample = product.row(i) / call.problem.shape.sample_tokens();
    const auto place = [&](int group) { return OctetPlace{sample, product.row(i), product.column(group)}; };
    Octet x[Product::kLaneGroups];
#pragma unroll
    for (int group = 0; group < Product::kLaneGroups; ++group) {
      if (product.column(group) < call.problem.shape.channels)
        x[group] = load_residual<Residual>(call.problem, place(group));
    }
#pragma unroll
    for (int group = 0; group < Product::kLaneGroups; ++group) {
      if (product.column(group) < call.problem.shape.channels)
        store_output<Residual>(call, place(group), x[group], product.result(i, group));
    }
  }
}

template <class T, Gelu Form>
__global__ void __launch_bounds__(SampleProduct<T>::kThreads, kSampleProductConfig.resident_blocks)
    project(const __grid_constant__ ForwardCall call) {
  const Shape& shape = call.problem.shape;
  // Backwards, since the end of Z is what L2 still holds.
  const SampleBlock block(call, static_cast<int>(gridDim.x) - 1 - block_index(), shape.channels);
  SampleProduct<T> product(block.first_token, block.first_column);
  const float* responses[SampleProduct<T>::kLaneRows];
#pragma unroll
  for (int i = 0; i < SampleProduct<T>::kLaneRows; ++i) {
    const std::int64_t sample = min(product.row(i), block.end_token - 1) / shape.sample_tokens();
    responses[i] = call.scratch.response + sample * shape.hidden;
  }
  ptx::wait_for_previous_kernel();
  product.multiply(as_operand(call.scratch.expanded, block.end_token, shape.hidden),
                   call.scratch.project.weight, shared_storage<typename SampleProduct<T>::SharedStorage>(),
                   [&](float2 z, int row, int k) {
                     // Beyond the edge Z is zero, so any κ will do.
                     const float2 factor = load_pair(responses[row] + min(k, shape.hidden - 2));
                     return float2{gelu<T, Form>(z.x).value * factor.x, gelu<T, Form>(z.y).value * factor.y};
                   });
  if (kIsFloat<T> || call.problem.x.dtype == DType::f32) {
    store_tile<T, float>(call, block, product);
  } else {
    store_tile<T, T>(call, block, product);
  }
}

}  // namespace project_kernel
}  // namespace

void launch_project(const ForwardCall& call, StreamView stream) {
  using namespace project_kernel;
  with_element_type(call.problem.dtype, [&]<class T>(T) {
    with_gelu(call.problem.gelu, [&]<class Form>(Form) {
      launch<project<T, Form::value>>(
          sample_product_launch<T>("project", call, call.problem.shape.channels, stream), call);
    });
  });
}

}  // namespace nearlight::convnext::gpu
