#pragma once

#include "ops/convnext/cpu/plan.hpp"

namespace nearlight::convnext::cpu {

/// Adds up the jobs' sums into the parameters' gradients. Every thread of the parallel region calls it.
void finish_parameter_gradients(const BackwardProblem& problem, const Plan& plan, const Scratch& scratch);

}  // namespace nearlight::convnext::cpu
