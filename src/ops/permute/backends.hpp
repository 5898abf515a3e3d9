#pragma once

#include "ops/permute/layout.hpp"
#include "ops/permute/plan.hpp"

namespace nearlight::permutation {

void copy_on_cpu(const Layout& layout);

/// Only builds with CUDA have these. Each is a module of its own, which CUDA loads when it is first used.
void launch(const DirectPlan& plan, StreamView stream);
void launch(const TiledPlan& plan, StreamView stream);

}  // namespace nearlight::permutation
