// The kernels of the forward pass, in the order of their launches. The first starts after the caller's work
// has ended. The others may start early, and wait for their predecessor before they read what any kernel
// wrote.
#pragma once

#include "ops/convnext/forward_plan.hpp"

namespace nearlight::convnext::gpu {

/// What every kernel takes, by value.
struct ForwardCall {
  ForwardProblem problem;
  ForwardPlan plan;
  ForwardScratch scratch;
};

/// Both layers as operands, with LayerNorm's affine step and β folded in.
void launch_fold_layers(const ForwardCall& call, StreamView stream);

/// x̂ and r, for NCHW and the standard filter.
void launch_depthwise_norm(const ForwardCall& call, StreamView stream);

/// In its place, for any filter and norm: u, and then x̂ and r from it.
void launch_filter_image(const ForwardCall& call, StreamView stream);
void launch_token_norm(const ForwardCall& call, StreamView stream);

/// The same for NHWC and the standard filter.
void launch_sliding_norm(const ForwardCall& call, StreamView stream);

/// Those of the above that the plan has.
void launch_first_steps(const ForwardCall& call, StreamView stream);

/// Z, and parts of Σ A².
void launch_expand(const ForwardCall& call, StreamView stream);

/// g and κ.
void launch_global_response(const ForwardCall& call, StreamView stream);

/// y, from Z.
void launch_project(const ForwardCall& call, StreamView stream);

// With separate products, these stand between and after them.

/// Parts of Σ A².
void launch_square_sums(const ForwardCall& call, StreamView stream);

/// A·κ.
void launch_respond(const ForwardCall& call, StreamView stream);

/// y, from the branch without its bias.
void launch_add_residual(const ForwardCall& call, StreamView stream);

}  // namespace nearlight::convnext::gpu
