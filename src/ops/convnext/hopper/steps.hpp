// The kernels of the Hopper variant, in the order of their launches.
#pragma once

#include "ops/convnext/hopper/plan.hpp"

namespace nearlight::convnext::hopper {

/// What both kernels take, by value.
struct Call {
  BackwardProblem problem;
  Plan plan;
  Scratch scratch;
};

/// How many workers of `mlp_gradient` the stream's multiprocessors hold at once; 0 if they cannot run them. A
/// green context or MPS may give it only a share of the GPU.
int count_resident_workers(StreamView stream);

/// Passes 1 and 2: du, and the parts of every gradient but the depthwise ones.
void launch_mlp_gradient(const Call& call, StreamView stream);

/// Whether the stream's multiprocessors hold all blocks of `short_backward` at once.
bool holds_short_backward(StreamView stream);

/// All that `mlp_gradient` does and, where the plan has quads, all that `channel_gradients` does.
void launch_short_backward(const Call& call, StreamView stream);

/// Pass 3 where the plan has strips, and the sums of all parts.
void launch_channel_gradients(const Call& call, StreamView stream);

}  // namespace nearlight::convnext::hopper
