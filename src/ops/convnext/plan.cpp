#include "ops/convnext/plan.hpp"

#include <algorithm>

namespace nearlight::convnext {
namespace {

// The tallest tile that still gives every multiprocessor work.
RowTile choose_row_tile(int tokens, int columns, const DeviceProperties& device) {
  const auto blocks = [&](int rows) {
    return static_cast<std::int64_t>(ceil_div(tokens, rows)) * ceil_div(columns, kProductColumns);
  };
  if (blocks(128) >= 2 * device.multiprocessors) return RowTile::rows_128;
  return blocks(32) > device.multiprocessors ? RowTile::rows_64 : RowTile::rows_32;
}

// One wave of blocks: every further split writes and reads a whole weight matrix.
TokenSplit split_tokens(const Shape& shape, int groups, int group_tokens, const DeviceProperties& device) {
  TokenSplit split{.groups = groups, .group_tokens = group_tokens};
  split.tile = split.chunks() > 128 ? HiddenTile::hidden_128 : HiddenTile::hidden_64;
  const int tiles = ceil_div(shape.hidden, split.tile) * channel_tiles(shape);
  split.chunks_per_split = ceil_div(split.chunks(), std::max(device.multiprocessors / tiles, 1));
  return split;
}

int choose_depthwise_workers(const Shape& shape, const DeviceProperties& device) {
  constexpr int kResidentBlocks = 2;
  const int most =
      std::max(kResidentBlocks * device.multiprocessors / ceil_div(shape.channels, kDepthwiseChannels), 1);
  return ceil_div(depthwise_tiles(shape), ceil_div(depthwise_tiles(shape), most));
}

}  // namespace

BackwardPlan plan_backward(const Shape& shape, const DeviceProperties& device) {
  return {.project_split = split_tokens(shape, shape.batch, shape.sample_tokens(), device),
          .expand_split = split_tokens(shape, 1, shape.tokens(), device),
          .grad_expanded_tile = choose_row_tile(shape.tokens(), shape.hidden, device),
          .grad_conv_tile = choose_row_tile(shape.tokens(), shape.channels, device),
          .depthwise_workers = choose_depthwise_workers(shape, device)};
}

BackwardScratch carve_scratch(WorkspaceCarver& carver, const BackwardProblem& problem,
                              const BackwardPlan& plan) {
  const Shape& shape = problem.shape;
  const int tokens = shape.tokens();
  const std::int64_t c = shape.channels;
  const std::int64_t k = shape.hidden;
  const auto elements = [&](std::int64_t count) {
    return carver.take_bytes(static_cast<std::size_t>(count) * size_of(problem.dtype));
  };
  const auto operand = [&](int rows, int columns, void* given = nullptr) {
    const std::int64_t count = static_cast<std::int64_t>(rows) * columns;
    return cuda::OperandMatrix{static_cast<std::uint16_t*>(given != nullptr ? given : elements(count)), count,
                               rows, columns};
  };
  const auto parts = [&](int count, std::int64_t size) {
    return Parts{carver.take<float>(count * size), count};
  };
  const int norm_parts =
      ceil_div(tokens, norm_is_fused(shape) ? warp_rows(plan.grad_conv_tile) : kNormTokens);
  const bool normalized_is_operand = problem.dtype != DType::f32 && problem.normalized.layout == Layout::nhwc;
  return {.grad_branch = operand(tokens, shape.channels),
          .normalized =
              operand(tokens, shape.channels, normalized_is_operand ? problem.normalized.data : nullptr),
          .project_weight_t = operand(shape.hidden, shape.channels),
          .expand_weight_t = operand(shape.channels, shape.hidden),
          .grad_expanded = operand(tokens, shape.hidden),
          .grad_conv = elements(tokens * c),
          .mean_norm = carver.take<float>(shape.batch),
          .response = carver.take<float>(shape.batch * k),
          .activation_factor = carver.take<float>(shape.batch * k),
          .s_parts = carver.take<float>(k * plan.project_split.meetings() * channel_tiles(shape)),
          .dwconv_weight = parts(plan.depthwise_workers, c * kFilterTaps),
          .dwconv_bias = parts(plan.depthwise_workers, c),
          .norm_weight = parts(norm_parts, c),
          .norm_bias = parts(norm_parts, c),
          .expand_weight = parts(plan.expand_split.splits(), k * c),
          .expand_bias = parts(plan.expand_split.splits(), k),
          .grn_weight = parts(shape.batch, k),
          .project_weight = parts(plan.project_split.splits(), c * k),
          .project_bias = parts(ceil_div(tokens, kConvertTile), c)};
}

std::size_t workspace_bytes(const BackwardProblem& problem, const BackwardPlan& plan) {
  WorkspaceCarver counter;
  carve_scratch(counter, problem, plan);
  return counter.used_bytes();
}

}  // namespace nearlight::convnext
