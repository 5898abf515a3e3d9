#pragma once

#include <string>

#include "ops/convnext/plan.hpp"
#include "ops/convnext/variants.hpp"

namespace nearlight::convnext::gpu {

/// Takes any plan, so that every tile can be tested and timed.
void backward_as_planned(const BackwardProblem& problem, const BackwardPlan& plan, const Context& context);

std::string tiles_of(const BackwardPlan& plan);

template <Products Kind>
inline constexpr Pass<BackwardProblem> kBackward{
    .takes = suit<Kind, BackwardProblem>,
    .workspace_bytes =
        [](const BackwardProblem& problem, const DeviceProperties& device) {
          return workspace_bytes(problem, plan_problem(problem, device, Kind));
        },
    .tiles = [](const BackwardProblem& problem, const DeviceProperties& device,
                StreamView /*stream*/) { return tiles_of(plan_problem(problem, device, Kind)); },
    .run =
        [](const BackwardProblem& problem, const DeviceProperties& device, const Context& context) {
          backward_as_planned(problem, plan_problem(problem, device, Kind), context);
        }};

}  // namespace nearlight::convnext::gpu
