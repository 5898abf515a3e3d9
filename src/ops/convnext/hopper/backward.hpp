// The Hopper kernels for a float32 backward pass.
#pragma once

#include <string>

#include "ops/convnext/hopper/plan.hpp"
#include "ops/convnext/variants.hpp"

namespace nearlight::convnext::hopper {

inline constexpr int kComputeCapability = 90;

bool serves_on(const BackwardProblem& problem, StreamView stream);

std::string tiles_of(const BackwardProblem& problem, const DeviceProperties& device, StreamView stream);

/// Takes any plan whose blocks fit the GPU, so that small tests can reach long ranges of tiles.
void backward_with_plan(const BackwardProblem& problem, const Plan& plan, const Context& context);

void backward(const BackwardProblem& problem, const DeviceProperties& device, const Context& context);

inline constexpr Kernels kKernels{
    .name = "hopper",
    .variant = "hopper",
    .compute_capability = kComputeCapability,
    .computes = [](DType branch) { return branch == DType::f32; },
    .backward = {has_served_shape, serves_on, most_workspace_bytes, tiles_of, backward}};

}  // namespace nearlight::convnext::hopper
