#pragma once

#include <cstddef>

#include "ops/convnext/problem.hpp"

namespace nearlight::convnext::cpu {

std::size_t forward_workspace_bytes(const ForwardProblem& problem, const DeviceProperties& device);

void forward(const ForwardProblem& problem, const DeviceProperties& device, const Context& context);

}  // namespace nearlight::convnext::cpu
