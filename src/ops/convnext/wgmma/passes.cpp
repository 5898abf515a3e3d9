#include "ops/convnext/wgmma/passes.hpp"

#include "ops/convnext/portable/separate_product.hpp"
#include "ops/convnext/wgmma/steps.hpp"

namespace nearlight::convnext::wgmma {

void run(const ForwardCall& call, StreamView stream) {
  gpu::launch_first_steps(call, stream);
  if (!is_narrow(call.problem.shape)) {
    launch_expand(call, stream);
    launch_project(call, stream);
  } else {
    if (call.problem.parameters.has_grn()) {
      launch_expand(call, stream);
      gpu::launch_global_response(call, stream);
    }
    launch_narrow_project(call, stream);
  }
  if (!adds_residual(call.problem)) gpu::launch_add_residual(call, stream);
}

void run(const BackwardCall& call, StreamView stream) {
  const BackwardProblem& problem = call.problem;
  const Shape& shape = problem.shape;
  const BackwardScratch& scratch = call.scratch;
  gpu::launch_prepare(call, stream);
  launch_grad_branch(call, stream);
  if (gpu::sums_projection(problem)) launch_project_weight_gradient(call, stream);
  gpu::launch_grn_gradient(call, stream);
  if (is_narrow(shape)) {
    launch_narrow_gradient(call, stream);
  } else {
    launch_grad_expanded(call, stream);
    launch_grad_conv(call, stream);
  }
  if (!fuses_norm(problem)) gpu::launch_norm_gradient(call, stream);
  if (problem.wants_parameters()) {
    gpu::launch_add_slices(call, stream);
    gpu::run_separately(
        call,
        {cuda::Depth::down_columns, shape.hidden, shape.channels, shape.tokens(), problem.dtype,
         scratch.grad_expanded.data, scratch.normalized.data, DType::f32, scratch.expand_weight.values},
        stream);
  }
  gpu::launch_last_steps(call, stream);
}

}  // namespace nearlight::convnext::wgmma
