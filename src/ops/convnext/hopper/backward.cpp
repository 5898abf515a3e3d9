#include "ops/convnext/hopper/backward.hpp"

#include <fmt/format.h>

#include "ops/convnext/hopper/steps.hpp"
#include "ops/convnext/portable/backward_steps.hpp"

namespace nearlight::convnext::hopper {
namespace {

void launch_portable_depthwise(const Call& call, StreamView stream) {
  gpu::launch_depthwise_gradient({.problem = call.problem,
                                  .plan = {.depthwise_workers = call.plan.depthwise_workers},
                                  .scratch = {.grad_conv = call.scratch.grad_conv,
                                              .dwconv_weight = call.scratch.dwconv_weight,
                                              .dwconv_bias = call.scratch.dwconv_bias}},
                                 stream);
}

Plan plan_on(const BackwardProblem& problem, const DeviceProperties& device, StreamView stream) {
  const std::optional<Plan> short_plan = plan_short_backward(problem, device);
  if (short_plan && holds_short_backward(stream)) return *short_plan;
  return plan_backward(problem, device, count_resident_workers(stream));
}

// `fast` takes longer to start, for its scales.
Precision precision_for(const BackwardProblem& problem, const Plan& plan) {
  constexpr int kLeastFastTiles = 14;
  return plan.worker_tiles < kLeastFastTiles ? Precision::accurate : problem.precision;
}

}  // namespace

bool serves_on(const BackwardProblem& problem, StreamView stream) {
  return serves(problem) && count_resident_workers(stream) > 0;
}

std::string tiles_of(const BackwardProblem& problem, const DeviceProperties& device, StreamView stream) {
  const Plan plan = plan_on(problem, device, stream);
  return fmt::format("{} {}workers of {} tiles, {} operands, {} depthwise step", plan.workers,
                     plan.is_short() ? "short " : "", plan.worker_tiles,
                     precision_for(problem, plan) == Precision::fast ? "rounded" : "split",
                     plan.has_own_depthwise() ? "own" : "portable");
}

void backward_with_plan(const BackwardProblem& problem, const Plan& plan, const Context& context) {
  WorkspaceCarver carver(context.workspace);
  Call call{.problem = problem, .plan = plan, .scratch = carve_scratch(carver, problem, plan)};
  if (plan.is_short()) {
    call.problem.precision = Precision::accurate;  // it rounds nothing that `channel_gradients` should mend
    launch_short_backward(call, context.stream);
    if (plan.has_quads()) return;
  } else {
    launch_mlp_gradient(call, context.stream);
  }
  if (!plan.has_strips()) launch_portable_depthwise(call, context.stream);
  launch_channel_gradients(call, context.stream);
}

void backward(const BackwardProblem& problem, const DeviceProperties& device, const Context& context) {
  const Plan plan = plan_on(problem, device, context.stream);
  BackwardProblem chosen = problem;
  chosen.precision = precision_for(problem, plan);
  backward_with_plan(chosen, plan, context);
}

}  // namespace nearlight::convnext::hopper
