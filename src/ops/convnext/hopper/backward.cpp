#include "ops/convnext/hopper/backward.hpp"

#include <algorithm>

#include "ops/convnext/cuda/backward.hpp"
#include "ops/convnext/cuda/backward_steps.hpp"
#include "ops/convnext/hopper/steps.hpp"
#include "runtime/cuda_status.hpp"
#include "runtime/per_device.hpp"

namespace nearlight::convnext::hopper {
namespace {

int resident_workers() {
  static PerDevice<int> counts;
  int device = 0;
  check_cuda(cudaGetDevice(&device), "asking for the current GPU");
  return counts.get(device, count_resident_workers);
}

void launch_portable_depthwise(const Call& call, StreamView stream) {
  gpu::launch_depthwise_gradient({.problem = call.problem,
                                  .plan = {.depthwise_workers = call.plan.depthwise_workers},
                                  .scratch = {.grad_conv = call.scratch.grad_conv,
                                              .dwconv_weight = call.scratch.dwconv_weight,
                                              .dwconv_bias = call.scratch.dwconv_bias}},
                                 stream);
}

}  // namespace

// A query knows no pointers, so it must leave room for the portable kernels too.
std::size_t backward_workspace_bytes(const BackwardProblem& problem, const DeviceProperties& device) {
  const std::size_t portable = gpu::backward_workspace_bytes<Products::fused>(problem, device);
  if (!has_served_shape(problem)) return portable;
  return std::max(portable, most_workspace_bytes(problem, device));
}

void backward_with_workers(const BackwardProblem& problem, const DeviceProperties& device, int workers,
                           const Context& context) {
  WorkspaceCarver carver(context.workspace);
  const Plan plan = plan_backward(problem, device, workers);
  const Call call{.problem = problem, .plan = plan, .scratch = carve_scratch(carver, problem, plan)};
  launch_mlp_gradient(call, context.stream);
  if (!plan.strips) launch_portable_depthwise(call, context.stream);
  launch_channel_gradients(call, context.stream);
}

void backward(const BackwardProblem& problem, const DeviceProperties& device, const Context& context) {
  if (const int workers = serves(problem) ? resident_workers() : 0; workers > 0) {
    backward_with_workers(problem, device, workers, context);
  } else {
    gpu::backward<Products::fused>(problem, device, context);
  }
}

}  // namespace nearlight::convnext::hopper
