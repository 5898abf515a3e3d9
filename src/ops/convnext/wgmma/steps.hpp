// Each of these kernels starts early and waits for the one before it. It does so before it lets the next one
// start, and so vouches for all before it.
#pragma once

#include "ops/convnext/wgmma/plan.hpp"

namespace nearlight::convnext::wgmma {

/// Whichever are wanted of Z, A and the parts of Σ A².
void launch_expand(const ForwardCall& call, StreamView stream);

/// g and κ, and then y, for a wide block.
void launch_project(const ForwardCall& call, StreamView stream);

/// y, from x̂ and κ.
void launch_narrow_project(const ForwardCall& call, StreamView stream);

/// G, its peaks and parts of db2, beside `prepare`.
void launch_grad_branch(const BackwardCall& call, StreamView stream);

/// Parts of Σ P·κ and of s.
void launch_project_weight_gradient(const BackwardCall& call, StreamView stream);

/// dZ and parts of db1, for a wide block.
void launch_grad_expanded(const BackwardCall& call, StreamView stream);

/// du, or only dZ V where the norm is not fused.
void launch_grad_conv(const BackwardCall& call, StreamView stream);

/// What the last two give, from x̂.
void launch_narrow_gradient(const BackwardCall& call, StreamView stream);

}  // namespace nearlight::convnext::wgmma
