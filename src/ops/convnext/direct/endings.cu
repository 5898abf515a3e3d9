// What follows the two products, in their results' place: GELU, and the residual. A thread takes an octet.

#include "cuda/launch.cuh"
#include "cuda/ptx/grid_dependency.cuh"
#include "cuda/reduce.cuh"
#include "ops/convnext/direct/elements.cuh"
#include "ops/convnext/direct/steps.hpp"
#include "ops/convnext/portable/gelu.cuh"

namespace nearlight::convnext::direct {
namespace {
namespace ending_kernels {

using namespace nearlight::cuda;

constexpr int kThreads = 256;

__device__ std::int64_t own_offset() {
  return (std::int64_t{block_index()} * kThreads + thread_index()) * Octet::kSize;
}

template <class T, Gelu Form>
__global__ void __launch_bounds__(kThreads) direct_gelu(T* activated, std::int64_t count) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  if (own_offset() >= count) return;
  Octet values = load_octet(activated + own_offset());
#pragma unroll
  for (float& value : values.values) value = gpu::gelu<T, Form>(value).value;
  store_octet(activated + own_offset(), values);
}

template <class T>
__global__ void __launch_bounds__(kThreads) direct_residual(const __grid_constant__ Call call) {
  ptx::let_next_kernel_start();
  const ForwardProblem& problem = call.problem;
  const std::int64_t offset = own_offset();
  const auto token = static_cast<int>(offset / problem.shape.channels);
  const auto channel = static_cast<int>(offset % problem.shape.channels);
  const void* layer_scale = call.parameters.layer_scale;
  if (token == 0 && layer_scale != nullptr) prefetch_at<T>(layer_scale, channel);
  ptx::wait_for_previous_kernel();
  if (token >= problem.shape.tokens()) return;
  const Octet scales = layer_scale == nullptr ? Octet::ones() : octet_at<T>(layer_scale, channel);
  const Octet branch = octet_at<T>(problem.y.data, offset);
  Octet values = octet_at<T>(problem.x.data, offset);
  const float scale = problem.sample_scale(token / problem.shape.sample_tokens());
#pragma unroll
  for (int i = 0; i < Octet::kSize; ++i) values[i] = fmaf(scale * scales[i], branch[i], values[i]);
  store_octet(static_cast<T*>(problem.y.data) + offset, values);
}

Launch over(const char* name, std::int64_t count, StreamView stream) {
  return {name, stream, ceil_div(count, kThreads * Octet::kSize), kThreads};
}

}  // namespace ending_kernels
}  // namespace

void launch_gelu(const Call& call, StreamView stream) {
  using namespace ending_kernels;
  const std::int64_t count = std::int64_t{call.problem.shape.tokens()} * call.problem.shape.hidden;
  cuda::with_element_type(call.problem.dtype, [&]<class T>(T) {
    gpu::with_gelu(call.problem.gelu, [&]<class Form>(Form) {
      launch<direct_gelu<T, Form::value>>(over("direct_gelu", count, stream), static_cast<T*>(call.activated),
                                          count);
    });
  });
}

void launch_residual(const Call& call, StreamView stream) {
  using namespace ending_kernels;
  const std::int64_t count = std::int64_t{call.problem.shape.tokens()} * call.problem.shape.channels;
  cuda::with_element_type(call.problem.dtype, [&]<class T>(T) {
    launch<direct_residual<T>>(over("direct_residual", count, stream), call);
  });
}

}  // namespace nearlight::convnext::direct
