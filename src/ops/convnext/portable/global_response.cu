// g = √(Σ A²) from its parts, then κ. A block takes a sample.

#include "cuda/launch.cuh"
#include "cuda/ptx/grid_dependency.cuh"
#include "ops/convnext/portable/forward_steps.hpp"
#include "ops/convnext/portable/response.cuh"

namespace nearlight::convnext::gpu {
namespace {
namespace global_response_kernel {

using namespace nearlight::cuda;

constexpr int kThreads = 512;

__global__ void __launch_bounds__(kThreads) global_response(const __grid_constant__ ForwardCall call) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  float* response =
      call.scratch.response + static_cast<std::int64_t>(block_index()) * call.problem.shape.hidden;
  respond_to_squares<kThreads>(call, block_index(),
                               [&](int k, const Octet& values) { store_octet(response + k, values); });
}

}  // namespace global_response_kernel
}  // namespace

void launch_global_response(const ForwardCall& call, StreamView stream) {
  using namespace global_response_kernel;
  launch<global_response>({"global_response", stream, call.problem.shape.batch, kThreads}, call);
}

}  // namespace nearlight::convnext::gpu
