#pragma once

#include <string>

#include "ops/convnext/forward_plan.hpp"
#include "ops/convnext/variants.hpp"

namespace nearlight::convnext::gpu {

void forward_as_planned(const ForwardProblem& problem, const ForwardPlan& plan, const Context& context);

std::string tiles_of(const ForwardPlan& plan);

template <Products Kind>
inline constexpr Pass<ForwardProblem> kForward{
    .takes = suit<Kind, ForwardProblem>,
    .workspace_bytes =
        [](const ForwardProblem& problem, const DeviceProperties& device) {
          return workspace_bytes(problem, plan_problem(problem, device, Kind));
        },
    .tiles = [](const ForwardProblem& problem, const DeviceProperties& device,
                StreamView /*stream*/) { return tiles_of(plan_problem(problem, device, Kind)); },
    .run =
        [](const ForwardProblem& problem, const DeviceProperties& device, const Context& context) {
          forward_as_planned(problem, plan_problem(problem, device, Kind), context);
        }};

}  // namespace nearlight::convnext::gpu
