#include "ops/convnext/cuda/backward.hpp"

#include "ops/convnext/cuda/backward_steps.hpp"

namespace nearlight::convnext::gpu {

std::size_t backward_workspace_bytes(const BackwardProblem& problem, const DeviceProperties& device) {
  return workspace_bytes(problem, plan_backward(problem.shape, device));
}

void backward(const BackwardProblem& problem, const DeviceProperties& device, const Context& context) {
  backward_as_planned(problem, plan_backward(problem.shape, device), context);
}

void backward_as_planned(const BackwardProblem& problem, const BackwardPlan& plan, const Context& context) {
  WorkspaceCarver carver(context.workspace);
  const BackwardCall call{.problem = problem, .plan = plan, .scratch = carve_scratch(carver, problem, plan)};
  launch_prepare(call, context.stream);
  launch_project_weight_gradient(call, context.stream);
  launch_grn_gradient(call, context.stream);
  launch_grad_expanded(call, context.stream);
  launch_grad_conv(call, context.stream);
  if (!norm_is_fused(problem.shape)) launch_norm_gradient(call, context.stream);
  launch_expand_weight_gradient(call, context.stream);
  launch_depthwise_gradient(call, context.stream);
  launch_finish(call, context.stream);
}

}  // namespace nearlight::convnext::gpu
