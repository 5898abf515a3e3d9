// The kernels around cuBLASLt's two products, in the order of their launches. Each starts early, and only
// prefetches until it has waited for the one before.
#pragma once

#include "ops/convnext/problem.hpp"

namespace nearlight::convnext::direct {

/// What every kernel takes, by value.
struct Call {
  ForwardProblem problem{};  // without its parameters
  ParameterPointers<const void> parameters{};

  float* filtered = nullptr;     // u, [tokens, C]
  void* normalized = nullptr;    // x̂·wl + bl, [tokens, C]
  void* activated = nullptr;     // Z, then A, then A·κ + β, [tokens, K]
  float* global_norm = nullptr;  // g, [B, K]
  void* library = nullptr;       // cuBLASLt's workspace
};

/// u, and then the norm with its affine step.
void launch_filter_and_norm(const Call& call, StreamView stream);

/// A, in Z's place.
void launch_gelu(const Call& call, StreamView stream);

/// g, and then A·κ + β in A's place.
void launch_response(const Call& call, StreamView stream);

/// y, in the branch's place.
void launch_residual(const Call& call, StreamView stream);

}  // namespace nearlight::convnext::direct
