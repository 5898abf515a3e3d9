// Tiles, grids and the workspace of the GPU backward pass. All of it is host arithmetic.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/convnext/sliding_plan.hpp"
#include "ops/convnext/tiling.hpp"

namespace nearlight::convnext {

inline constexpr int kConvertTile = 64;  // tokens and channels that a block turns into an operand
inline constexpr int kChunkTokens = 32;  // a step of a sum over tokens
inline constexpr int kFinishRows = 32;   // hidden channels a part of dwl and dbl

/// Tokens a block of the products whose rows are tokens.
enum class RowTile : std::uint8_t { rows_32 = 32, rows_64 = 64, rows_128 = 128 };

/// Tokens a warp of those products.
constexpr int warp_rows(RowTile tile) { return static_cast<int>(tile) / 2; }

/// Hidden channels a block of the products that sum over tokens.
enum class HiddenTile : std::uint8_t { hidden_64 = 64, hidden_128 = 128 };

/// How a sum over tokens is shared among blocks. Tokens come in groups, and no chunk spans two groups.
struct TokenSplit {
  HiddenTile tile = HiddenTile::hidden_128;
  int groups = 0;
  int group_tokens = 0;
  int chunks_per_split = 0;

  [[nodiscard]] NEARLIGHT_HOST_DEVICE int group_chunks() const {
    return ceil_div(group_tokens, kChunkTokens);
  }
  [[nodiscard]] NEARLIGHT_HOST_DEVICE int chunks() const { return groups * group_chunks(); }
  [[nodiscard]] NEARLIGHT_HOST_DEVICE int splits() const { return ceil_div(chunks(), chunks_per_split); }
  [[nodiscard]] NEARLIGHT_HOST_DEVICE int first_split_of(int group) const {
    return group * group_chunks() / chunks_per_split;
  }
  [[nodiscard]] NEARLIGHT_HOST_DEVICE int last_split_of(int group) const {
    return ((group + 1) * group_chunks() - 1) / chunks_per_split;
  }

  /// Splits and groups both only grow along the tokens, so their sum numbers the pairs that meet.
  NEARLIGHT_HOST_DEVICE static int meeting(int split, int group) { return split + group; }
  [[nodiscard]] int meetings() const { return splits() + groups - 1; }
};

struct BackwardPlan {
  Products products = Products::fused;
  int depthwise_workers = 0;  // blocks that share the image tiles of one group of channels
  SlidingGradient sliding{};

  // With fused products.
  TokenSplit project_split{};                     // P = Gᵀ A, a group a sample
  TokenSplit expand_split{};                      // Q = dZᵀ x̂, one group
  RowTile grad_expanded_tile = RowTile::rows_64;  // no taller: its epilogue needs the registers
  RowTile grad_conv_tile = RowTile::rows_128;

  // With separate ones.
  SampleSlices slices{};

  // The parts that these sums come in. Fused products have their own splits for all but the last.
  struct PartCounts {
    int s_per_sample = 0;
    int project_weight = 1;
    int expand_bias = 0;
    int project_bias = 0;
  } parts{};

  /// LayerNorm's backward step needs a token's every channel, so only one tile's worth runs as an epilogue.
  [[nodiscard]] bool fuses_norm(const BackwardProblem& problem) const {
    return products == Products::fused && channel_tiles(problem.shape) == 1 && problem.norm == Norm::layer;
  }

  /// The rows of `s_parts` that add up to a sample's s.
  struct Rows {
    std::int64_t first;
    int count;
  };
  [[nodiscard]] NEARLIGHT_HOST_DEVICE Rows s_rows(const Shape& shape, int sample) const {
    if (products != Products::fused)
      return {static_cast<std::int64_t>(sample) * parts.s_per_sample, parts.s_per_sample};
    const int first = project_split.first_split_of(sample);
    return {static_cast<std::int64_t>(TokenSplit::meeting(first, sample)) * channel_tiles(shape),
            (project_split.last_split_of(sample) - first + 1) * channel_tiles(shape)};
  }
};

int choose_depthwise_workers(const Shape& shape, const DeviceProperties& device);

BackwardPlan plan_backward(const Shape& shape, const DeviceProperties& device,
                           Products products = Products::fused);

/// Whether one kernel computes both dx and dWd. If not, each has its own, which takes any filter.
inline bool fuses_depthwise(const BackwardProblem& problem) {
  return problem.shape.has_standard_filter() && problem.wants_all();
}

/// The plan for the shape, with workers that suit the problem's depthwise kernel.
BackwardPlan plan_problem(const BackwardProblem& problem, const DeviceProperties& device, Products products);

/// The parts of the workspace.
struct BackwardScratch {
  cuda::OperandMatrix grad_branch{};       // G, [tokens, C]; dy itself where that will do
  cuda::OperandMatrix normalized{};        // x̂, [tokens, C]; the argument itself where that will do
  cuda::OperandMatrix project_weight_t{};  // (W2·λ / gain)ᵀ, [K, C]
  cuda::OperandMatrix expand_weight_t{};   // Vᵀ, [C, K]
  cuda::OperandMatrix grad_expanded{};     // dZ, [tokens, K]
  void* grad_conv = nullptr;               // du, [tokens, C] of the branch's dtype

  // λ starts at 1e-6, where float16 underflows. So dZ and du leave out its root mean square, the gain, and
  // whatever they add up to is multiplied by it. Null without a layer scale.
  float* gain = nullptr;

  float* mean_norm = nullptr;          // m, [B]
  float* response = nullptr;           // κ, [B, K]
  float* activation_factor = nullptr;  // q, [B, K]
  float* s_parts = nullptr;            // rows of K; see BackwardPlan::s_rows

  Parts dwconv_weight{};
  Parts dwconv_bias{};
  Parts norm_weight{};
  Parts norm_bias{};
  Parts expand_weight{};  // of Q
  Parts expand_bias{};
  Parts grn_weight{};
  Parts project_weight{};  // of Σ P·κ
  Parts project_bias{};

  // With separate products.
  void* responded = nullptr;  // A·κ, [tokens, K]
  Parts sliced_expand_bias{};
  void* library = nullptr;

  // Null unless Hopper's kernels want them.
  unsigned* sample_peaks = nullptr;     // the bits of the largest |G|, [B]; `prepare` clears them
  float* folded_expand_bias = nullptr;  // b1 + W1 bl, [K]
};

BackwardScratch carve_scratch(WorkspaceCarver& carver, const BackwardProblem& problem,
                              const BackwardPlan& plan);

}  // namespace nearlight::convnext
