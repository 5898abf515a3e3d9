// Hopper's kernels for bfloat16 and float16 branches.
#pragma once

#include <string>

#include "cuda/library_product.hpp"
#include "ops/convnext/variants.hpp"
#include "ops/convnext/wgmma/plan.hpp"

namespace nearlight::convnext::wgmma {

void run(const ForwardCall& call, StreamView stream);
void run(const BackwardCall& call, StreamView stream);

template <class Problem, bool (*Suits)(const Shape&)>
inline constexpr Pass<Problem> kPass{
    .takes = [](const Problem& problem) { return problem.gelu == Gelu::erf && Suits(problem.shape); },
    .workspace_bytes =
        [](const Problem& problem, const DeviceProperties& device) {
          WorkspaceCarver counter;
          lay_out(problem, device, counter);
          return counter.used_bytes();
        },
    .tiles =
        [](const Problem& problem, const DeviceProperties& /*device*/, StreamView /*stream*/) {
          return "tiles of " + std::to_string(tile_channels(problem.shape)) + " channels";
        },
    .run =
        [](const Problem& problem, const DeviceProperties& device, const Context& context) {
          WorkspaceCarver carver(context.workspace);
          run(lay_out(problem, device, carver), context.stream);
        }};

template <bool (*Suits)(const Shape&)>
constexpr Kernels kernels_for(std::string_view name, bool recomputes_expanded) {
  return {.name = name,
          .variant = "wgmma",
          .compute_capability = 90,
          .computes = [](DType branch) { return branch != DType::f32 && cuda::has_library_products(); },
          .is_preferred = [](const Shape& shape, DType, Precision) { return pays(shape); },
          .recomputes_expanded = recomputes_expanded,
          .forward = kPass<ForwardProblem, Suits>,
          .backward = kPass<BackwardProblem, Suits>};
}

inline constexpr Kernels kNarrowKernels = kernels_for<is_narrow>("wgmma narrow", true);
inline constexpr Kernels kWideKernels = kernels_for<is_wide>("wgmma wide", false);

}  // namespace nearlight::convnext::wgmma
