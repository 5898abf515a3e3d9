// Tiles and workspace of Hopper's kernels for 16-bit branches. All of it is host arithmetic.
#pragma once

#include "ops/convnext/portable/backward_steps.hpp"
#include "ops/convnext/portable/forward_steps.hpp"

namespace nearlight::convnext::wgmma {

inline constexpr int kHiddenTile = 128;
inline constexpr int kPieceTokens = 200;  // holds 14×14, and pads 28×28 and 56×56 by 2%
inline constexpr int kWideTokens = 128;   // a tile of `project` and `grad_conv`
inline constexpr int kGroupTokens = 64;   // a warpgroup's rows, and a step of the sum over tokens
inline constexpr int kNarrowChannels = 128;
inline constexpr int kNarrowHidden = 512;
inline constexpr int kNarrowGradientGroups = 2;
inline constexpr int kNarrowGradientWarps = 4 * kNarrowGradientGroups;
inline constexpr int kMostSlicesPerSplit = 1024;

/// A narrow block's kernels compute Z again from x̂, which takes half as long as moving it.
inline bool is_narrow(const Shape& shape) {
  return shape.channels <= kNarrowChannels && shape.hidden <= kNarrowHidden;
}

/// A tile of a wide block may then span two samples, and no more.
inline bool is_wide(const Shape& shape) {
  return shape.channels > kNarrowChannels && shape.sample_tokens() >= kWideTokens;
}

/// The channels of a tile: 64, 96 or 128 in a narrow block, and 192 or 256 in a wide one.
int tile_channels(const Shape& shape);

inline int channel_tiles_of(const Shape& shape) { return ceil_div(shape.channels, tile_channels(shape)); }

/// cuBLASLt wins where our tiles leave most multiprocessors idle, and where very wide blocks leave a fifth of
/// each piece empty. Whether Z is saved must not depend on the batch, so narrow blocks always pay.
bool pays(const Shape& shape);

NEARLIGHT_HOST_DEVICE inline int hidden_tiles(const Shape& shape) {
  return ceil_div(shape.hidden, kHiddenTile);
}

/// Neighbouring hidden tiles share the tokens that they load, if they pair up.
inline int hidden_cluster(const Shape& shape) { return hidden_tiles(shape) % 2 == 0 ? 2 : 1; }

NEARLIGHT_HOST_DEVICE inline SampleSlices pieces_of(const Shape& shape) {
  return {ceil_div(shape.sample_tokens(), kPieceTokens), kPieceTokens};
}

/// A narrow kernel's blocks each take a run of tiles of 64 tokens, a few at a time. No tile spans two
/// samples.
struct NarrowRuns {
  int tiles_per_sample = 0;
  int rounds = 0;
  int blocks = 0;

  static NarrowRuns of(const Shape& shape, int tiles_at_once, int multiprocessors);
};

/// How P = Gᵀ A is shared out. Each split takes a run of slices for each tile of dW2.
struct WeightSplits {
  SampleSlices slices{};
  int slices_per_split = 0;
  int count = 0;

  static WeightSplits of(const Shape& shape, int multiprocessors);
};

/// What the kernels take, by value. The portable steps between them take its base.
struct ForwardCall : gpu::ForwardCall {
  int multiprocessors = 0;
  bool stores_activated = false;
  void* activated = nullptr;         // A, [tokens, K]; in Z's place for inference
  void* response_offsets = nullptr;  // κ − 1 in the branch's dtype, [B, K rounded up to 64]
};

struct BackwardCall : gpu::BackwardCall {
  int multiprocessors = 0;
  WeightSplits splits{};
  SampleSlices branch_slices{};
  NarrowRuns runs{};
};

/// The shape with which a sweep runs over [tokens, C].
NEARLIGHT_HOST_DEVICE inline Shape over_channels(Shape shape) {
  shape.hidden = shape.channels;
  return shape;
}

ForwardCall lay_out(const ForwardProblem& problem, const DeviceProperties& device, WorkspaceCarver& carver);
BackwardCall lay_out(const BackwardProblem& problem, const DeviceProperties& device, WorkspaceCarver& carver);

/// Where a hidden channel's κ − 1 lies, so that a thread's 16 of every 64 are neighbours.
NEARLIGHT_HOST_DEVICE inline int offset_place(int k) {
  return k / 64 * 64 + k % 8 / 2 * 16 + k % 64 / 8 * 2 + k % 2;
}

/// Whether the product's epilogue adds x and writes y. If not, it writes the branch for `add_residual`.
NEARLIGHT_HOST_DEVICE inline bool adds_residual(const ForwardProblem& problem) {
  return problem.x.layout == Layout::nhwc && problem.y.layout == Layout::nhwc;
}

/// Whether the product's epilogue is LayerNorm's step. A cluster holds at most two tiles of a token's
/// channels.
inline bool fuses_norm(const BackwardProblem& problem) {
  return problem.norm == Norm::layer && channel_tiles_of(problem.shape) <= 2;
}

}  // namespace nearlight::convnext::wgmma
