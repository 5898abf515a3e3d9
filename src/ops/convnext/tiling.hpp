// What the plans of the GPU forward and backward passes share.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/workspace.hpp"
#include "cuda/library_product.hpp"
#include "cuda/operand_matrix.hpp"
#include "ops/convnext/problem.hpp"
#include "ops/convnext/rounding.hpp"

namespace nearlight::convnext {

inline constexpr int kProductColumns = 128;    // every product's tile is this wide
inline constexpr int kDepthwiseTile = 14;      // pixels, each way
inline constexpr int kDepthwiseChannels = 16;  // channels a block
inline constexpr int kSweepColumns = 128;      // hidden channels a block of a sweep over Z

using cuda::kLibraryWorkspaceBytes;

enum class Products : std::uint8_t {
  fused,    // ours, with GELU and GRN in their prologues and epilogues
  library,  // cuBLASLt's, with sweeps over Z between them
  floats,   // the same with ours in plain float32
  wgmma,    // Hopper's, fused but for Q
};

inline bool has_sweeps(Products products) {
  return products == Products::library || products == Products::floats;
}

template <Products Kind, class Problem>
bool suit(const Problem& problem) {
  return Kind != Products::floats ||
         (problem.dtype == DType::f32 && problem.precision == Precision::accurate &&
          !bears_rounding(problem.shape));
}

NEARLIGHT_HOST_DEVICE inline int channel_tiles(const Shape& shape) {
  return ceil_div(shape.channels, kProductColumns);
}

NEARLIGHT_HOST_DEVICE inline int depthwise_tiles(const Shape& shape) {
  return shape.batch * ceil_div(shape.height, kDepthwiseTile) * ceil_div(shape.width, kDepthwiseTile);
}

/// Each sample's tokens, cut into slices that no other sample shares.
struct SampleSlices {
  int per_sample = 0;
  int tokens = 0;

  struct Slice {
    int sample;
    int first_token;
    int end_token;
  };

  static SampleSlices of(const Shape& shape, int tokens) {
    return {ceil_div(shape.sample_tokens(), tokens), tokens};
  }

  [[nodiscard]] NEARLIGHT_HOST_DEVICE Slice at(const Shape& shape, int index) const {
    const int sample = index / per_sample;
    const int first = sample * shape.sample_tokens() + index % per_sample * tokens;
    const int sample_end = (sample + 1) * shape.sample_tokens();
    return {sample, first, first + tokens < sample_end ? first + tokens : sample_end};
  }
};

/// Even slices, long ones unless that leaves too few blocks to fill the GPU several times over.
inline SampleSlices slices_for_sweeps(const Shape& shape, const DeviceProperties& device) {
  const std::int64_t columns =
      static_cast<std::int64_t>(shape.tokens()) * ceil_div(shape.hidden, kSweepColumns);
  const std::int64_t longest =
      std::clamp<std::int64_t>(columns / (std::int64_t{16} * device.multiprocessors), 64, 256);
  return SampleSlices::of(shape, ceil_div(shape.sample_tokens(), ceil_div(shape.sample_tokens(), longest)));
}

/// Partial sums that a later kernel adds up: `count` arrays, one after another.
struct Parts {
  float* values = nullptr;
  int count = 0;
};

NEARLIGHT_HOST_DEVICE inline cuda::OperandMatrix as_operand(void* data, int rows, int columns,
                                                            Products products = Products::fused) {
  return {static_cast<std::uint16_t*>(data), static_cast<std::int64_t>(rows) * columns, rows, columns,
          products != Products::fused};
}

/// An operand takes as many bytes as an ordinary matrix of its dtype.
inline cuda::OperandMatrix take_operand(WorkspaceCarver& carver, DType dtype, int rows, int columns,
                                        Products products = Products::fused) {
  return as_operand(
      carver.take_bytes(static_cast<std::size_t>(rows) * static_cast<std::size_t>(columns) * size_of(dtype)),
      rows, columns, products);
}

/// The bytes that `carve_scratch` lays out.
template <class Problem, class Plan>
std::size_t workspace_bytes(const Problem& problem, const Plan& plan) {
  WorkspaceCarver counter;
  carve_scratch(counter, problem, plan);
  return counter.used_bytes();
}

}  // namespace nearlight::convnext
