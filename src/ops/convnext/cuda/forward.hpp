#pragma once

#include <cstddef>

#include "ops/convnext/forward_plan.hpp"

namespace nearlight::convnext::gpu {

void forward_as_planned(const ForwardProblem& problem, const ForwardPlan& plan, const Context& context);

template <Products Kind>
std::size_t forward_workspace_bytes(const ForwardProblem& problem, const DeviceProperties& device) {
  return workspace_bytes(problem, plan_forward(problem.shape, device, Kind));
}

template <Products Kind>
void forward(const ForwardProblem& problem, const DeviceProperties& device, const Context& context) {
  forward_as_planned(problem, plan_forward(problem.shape, device, Kind), context);
}

}  // namespace nearlight::convnext::gpu
