#pragma once

#include <cstddef>

#include "ops/convnext/plan.hpp"

namespace nearlight::convnext::gpu {

std::size_t backward_workspace_bytes(const BackwardProblem& problem, const DeviceProperties& device);

void backward(const BackwardProblem& problem, const DeviceProperties& device, const Context& context);

/// The same under any plan, so that every tile can be tested and timed.
void backward_as_planned(const BackwardProblem& problem, const BackwardPlan& plan, const Context& context);

}  // namespace nearlight::convnext::gpu
