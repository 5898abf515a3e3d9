// The Hopper variant. A problem that its kernels do not serve runs on the portable ones.
#pragma once

#include <cstddef>

#include "ops/convnext/problem.hpp"

namespace nearlight::convnext::hopper {

inline constexpr int kComputeCapability = 90;

std::size_t backward_workspace_bytes(const BackwardProblem& problem, const DeviceProperties& device);

/// Takes any number of workers that fits the GPU, so that small tests can reach long ranges of tiles.
void backward_with_workers(const BackwardProblem& problem, const DeviceProperties& device, int workers,
                           const Context& context);

void backward(const BackwardProblem& problem, const DeviceProperties& device, const Context& context);

}  // namespace nearlight::convnext::hopper
