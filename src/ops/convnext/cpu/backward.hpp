#pragma once

#include <cstddef>

#include "ops/convnext/problem.hpp"

namespace nearlight::convnext::cpu {

std::size_t backward_workspace_bytes(const BackwardProblem& problem, const DeviceProperties& device);

void backward(const BackwardProblem& problem, const DeviceProperties& device, const Context& context);

}  // namespace nearlight::convnext::cpu
