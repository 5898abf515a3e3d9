// How a pass is cut into jobs, and where the backward pass keeps things. Each job has sums of its own, which
// are added in a fixed order, so the result does not depend on which thread takes which job.
#pragma once

#include <cstdint>

#include "core/workspace.hpp"
#include "ops/convnext/cpu/range.hpp"
#include "ops/convnext/problem.hpp"

namespace nearlight::convnext::cpu {

/// The largest piece of a product that a thread takes at once. With its operands it stays in L2.
inline constexpr std::int64_t kTileRows = 256;
inline constexpr std::int64_t kTileColumns = 256;

template <class Function>
void for_each_tile(Range rows, const Function& function) {
  const std::int64_t tiles = ceil_div(rows.size(), kTileRows);
  for (std::int64_t tile = 0; tile < tiles; ++tile) function(rows.part(tile, tiles));
}

/// Cuts rows into equal groups and columns into blocks. A job is one block of one group.
struct Split {
  std::int64_t groups = 1;
  std::int64_t columns = 0;
  std::int64_t block_width = 1;

  [[nodiscard]] std::int64_t blocks() const { return ceil_div(columns, block_width); }
  [[nodiscard]] std::int64_t jobs() const { return groups * blocks(); }
  [[nodiscard]] std::int64_t group_of(std::int64_t job) const { return job / blocks(); }
  [[nodiscard]] Range rows_of(std::int64_t job, Range rows) const { return rows.part(group_of(job), groups); }
  [[nodiscard]] Range columns_of(std::int64_t job) const {
    return Range{0, columns}.block(job % blocks(), block_width);
  }
};

struct Plan {
  int threads = 1;
  std::int64_t round_samples = 1;  ///< samples go through all stages in rounds, to keep dZ near the cache
  Split hidden{};                  ///< a round's tokens by K
  Split channels{};                ///< a round's tokens by C
  Split depthwise{};               ///< a round's image rows by C
};

enum class Direction : std::uint8_t { forward, backward };

Plan make_plan(const Shape& shape, int threads, Direction direction);

/// Adds up one sample's sums over tokens. A group of `rows` leaves its part in row sample + group of `parts`.
void add_sample_parts(const Shape& shape, const Split& split, Range rows, std::int64_t sample,
                      const double* parts, double* sums);

/// The workspace's parts. Rows count from the round's first token, and samples from its first sample.
struct Scratch {
  float* branch;           ///< [rows, C]: G, then e, then du
  float* scaled_branch;    ///< [rows, C]: G·λ, where there is a layer scale
  float* affine;           ///< [rows, C]: x̂·wl + bl
  float* normalized;       ///< [rows, C]: x̂, unless it came in NHWC order
  float* hidden;           ///< [rows, K]: G W2, then dZ
  float* grn_mean;         ///< [samples]: m
  float* kappa;            ///< [samples, K]
  float* q;                ///< [samples, K]
  double* s_parts;         ///< [samples + groups, K]: a group's part of a sample's s is in row sample + group
  double* s;               ///< [samples, K]
  float* project_parts;    ///< [groups − 1, C, K]: Gᵀ(A·κ + β); group 0 sums into the result itself
  float* expand_parts;     ///< [groups − 1, K, C]: dW1, likewise
  double* expand_bias;     ///< [groups, K]
  double* grn_bias;        ///< [groups, K]
  double* norm_sums;       ///< [channel groups, 2, C]: dwl and dbl
  float* norm_bias;        ///< [C]: bl, also where the call does not give it
  double* grn_weight;      ///< [K]
  double* depthwise_sums;  ///< [depthwise groups, depthwise_sums(shape), C]
  float* tiles;            ///< [threads, kTileRows · kTileColumns]
};

Scratch carve_scratch(const BackwardProblem& problem, const Plan& plan, WorkspaceCarver& carver);

}  // namespace nearlight::convnext::cpu
