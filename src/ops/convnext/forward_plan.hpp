// Grids and the workspace of the GPU forward pass. All of it is host arithmetic.
#pragma once

#include "ops/convnext/sliding_plan.hpp"
#include "ops/convnext/tiling.hpp"

namespace nearlight::convnext {

inline constexpr int kForwardRows = 128;  // tokens a block of the fused products

struct ForwardPlan {
  Products products = Products::fused;
  SampleSlices slices{};  // of the fused products or of the sweeps
  SlidingNorm sliding{};
  bool stores_expanded = true;
  bool spans_samples = false;  // the fused products' tiles do, and a sweep adds up Σ A²
};

ForwardPlan plan_forward(const Shape& shape, const DeviceProperties& device, Products products);

/// The plan for the shape, with the sliding kernel if that takes the problem.
ForwardPlan plan_problem(const ForwardProblem& problem, const DeviceProperties& device, Products products);

/// Whether the library's second product can add x and write y itself.
bool library_writes_y(const ForwardProblem& problem);

/// A linear layer that has taken in the affine step before it.
struct FoldedLayer {
  cuda::OperandMatrix weight{};
  float* bias = nullptr;
  void* rounded_bias = nullptr;  // in the branch's dtype
};

/// The parts of the workspace, and the saved tensors wherever they live.
struct ForwardScratch {
  void* normalized = nullptr;
  float* rstd = nullptr;
  void* expanded = nullptr;
  float* global_norm = nullptr;

  FoldedLayer expand{};             // V and b1 + W1 bl
  FoldedLayer project{};            // W2 and b2 + W2 β
  unsigned* groups_done = nullptr;  // a count for each depthwise tile
  float* square_parts = nullptr;    // of Σ (A·scale)², [B, slices, K]
  float* response = nullptr;        // κ, [B, K]

  // [K]: a power of two that keeps a channel's A² within float32's range. 16-bit branches have ones.
  float* square_scales = nullptr;

  // With separate products.
  void* responded = nullptr;  // A·κ, [tokens, K]; in Z's place for inference
  void* branch = nullptr;     // [tokens, C]; in x̂'s place for inference
  void* library = nullptr;
};

ForwardScratch carve_scratch(WorkspaceCarver& carver, const ForwardProblem& problem, const ForwardPlan& plan);

}  // namespace nearlight::convnext
