#pragma once

#include <cstddef>

#include "ops/convnext/plan.hpp"

namespace nearlight::convnext::gpu {

/// Takes any plan, so that every tile can be tested and timed.
void backward_as_planned(const BackwardProblem& problem, const BackwardPlan& plan, const Context& context);

template <Products Kind>
std::size_t backward_workspace_bytes(const BackwardProblem& problem, const DeviceProperties& device) {
  return workspace_bytes(problem, plan_backward(problem.shape, device, Kind));
}

template <Products Kind>
void backward(const BackwardProblem& problem, const DeviceProperties& device, const Context& context) {
  backward_as_planned(problem, plan_backward(problem.shape, device, Kind), context);
}

}  // namespace nearlight::convnext::gpu
