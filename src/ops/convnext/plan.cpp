#include "ops/convnext/plan.hpp"

#include <algorithm>

#include "ops/convnext/filter_tiling.hpp"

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

// At most one wave of blocks: every further split writes and reads a whole weight matrix.
void share_out(TokenSplit& split, int blocks_per_multiprocessor, const Shape& shape,
               const DeviceProperties& device) {
  const int tiles = ceil_div(shape.hidden, split.tile) * channel_tiles(shape);
  split.chunks_per_split =
      ceil_div(split.chunks(), std::max(blocks_per_multiprocessor * device.multiprocessors / tiles, 1));
}

// The thresholds of these two come from a sweep at 128 channels on a Hopper GPU.
TokenSplit split_project(const Shape& shape, const DeviceProperties& device) {
  TokenSplit split{.groups = shape.batch, .group_tokens = shape.sample_tokens()};
  split.tile = split.chunks() > 512 ? HiddenTile::hidden_128 : HiddenTile::hidden_64;
  share_out(split, split.tile == HiddenTile::hidden_64 && split.chunks() > 64 ? 2 : 1, shape, device);
  return split;
}

// It runs beside another kernel, so it pays to leave that one room for longer.
TokenSplit split_expand(const Shape& shape, const DeviceProperties& device) {
  TokenSplit split{.groups = 1, .group_tokens = shape.tokens()};
  split.tile =
      split.chunks() > 2048 || channel_tiles(shape) > 1 ? HiddenTile::hidden_128 : HiddenTile::hidden_64;
  share_out(split, split.tile == HiddenTile::hidden_64 && split.chunks() > 512 ? 2 : 1, shape, device);
  return split;
}

float* only_if(bool wanted, float* part) { return wanted ? part : nullptr; }

// The fewest that end as early as one wave of blocks can.
int workers_for(int tiles, int channel_groups, int resident_blocks, const DeviceProperties& device) {
  const int most = std::max(resident_blocks * device.multiprocessors / channel_groups, 1);
  return ceil_div(tiles, ceil_div(tiles, most));
}

}  // namespace

int choose_depthwise_workers(const Shape& shape, const DeviceProperties& device) {
  return workers_for(depthwise_tiles(shape), ceil_div(shape.channels, kDepthwiseChannels), 2, device);
}

BackwardPlan plan_backward(const Shape& shape, const DeviceProperties& device, Products products) {
  const SampleSlices slices = slices_for_sweeps(shape, device);
  return {
      .products = products,
      .depthwise_workers = choose_depthwise_workers(shape, device),
      .project_split = split_project(shape, device),
      .expand_split = split_expand(shape, device),
      .grad_expanded_tile = std::min(choose_row_tile(shape.tokens(), shape.hidden, device), RowTile::rows_64),
      .grad_conv_tile = choose_row_tile(shape.tokens(), shape.channels, device),
      .slices = slices,
      .parts = {.s_per_sample = slices.per_sample,
                .expand_bias = shape.batch * slices.per_sample,
                .project_bias = ceil_div(shape.tokens(), kConvertTile)}};
}

BackwardPlan plan_problem(const BackwardProblem& problem, const DeviceProperties& device, Products products) {
  BackwardPlan plan = plan_backward(problem.shape, device, products);
  plan.sliding = SlidingGradient::plan(problem, device);
  if (plan.sliding.workers > 0) {
    plan.depthwise_workers = plan.sliding.workers;
  } else if (!fuses_depthwise(problem)) {
    const FilterTiling tiling = tile_for_filter(problem.shape);
    plan.depthwise_workers = workers_for(tiling.tiles, tiling.groups, 3, device);
  }
  return plan;
}

BackwardScratch carve_scratch(WorkspaceCarver& carver, const BackwardProblem& problem,
                              const BackwardPlan& plan) {
  const Shape& shape = problem.shape;
  const int tokens = shape.tokens();
  const std::int64_t c = shape.channels;
  const std::int64_t k = shape.hidden;
  const bool fused = plan.products == Products::fused;
  const auto operand = [&](int rows, int columns) {
    return take_operand(carver, problem.dtype, rows, columns, plan.products);
  };
  const auto operand_for = [&](const Image& image, bool unscaled) {
    const bool will_do = unscaled && image.dtype == problem.dtype && image.layout == Layout::nhwc &&
                         !(fused && image.dtype == DType::f32);
    return will_do ? as_operand(image.data, tokens, shape.channels, plan.products)
                   : operand(tokens, shape.channels);
  };
  const auto parts = [&](int count, std::int64_t size) {
    return Parts{carver.take<float>(count * size), count};
  };
  const auto if_wanted = [&](int count) { return problem.wants_parameters() ? count : 0; };
  const int filter_parts = problem.wants_filter() ? plan.depthwise_workers : 0;
  const int norm_parts = ceil_div(shape.hidden, kFinishRows);
  const int expand_parts = if_wanted(fused ? plan.expand_split.splits() : 1);
  const BackwardPlan::Rows last_s_rows = plan.s_rows(shape, shape.batch - 1);
  return {.grad_branch = operand_for(problem.grad_y, !problem.sample_scale.given),
          .normalized = operand_for(problem.normalized, true),
          .project_weight_t = operand(shape.hidden, shape.channels),
          .expand_weight_t = operand(shape.channels, shape.hidden),
          .grad_expanded = operand(tokens, shape.hidden),
          .grad_conv = operand(tokens, shape.channels).data,
          .gain = only_if(problem.parameters.layer_scale != nullptr, carver.take<float>(1)),
          .mean_norm = carver.take<float>(shape.batch),
          .response = carver.take<float>(shape.batch * k),
          .activation_factor = carver.take<float>(shape.batch * k),
          .s_parts = carver.take<float>(k * (last_s_rows.first + last_s_rows.count)),
          .dwconv_weight = parts(filter_parts, c * shape.filter.taps()),
          .dwconv_bias = parts(filter_parts, c),
          .norm_weight = parts(norm_parts, c),
          .norm_bias = parts(norm_parts, c),
          .expand_weight = parts(expand_parts, k * c),
          .expand_bias = parts(expand_parts, k),
          .grn_weight = parts(shape.batch, k),
          .project_weight = parts(fused ? plan.project_split.splits() : plan.parts.project_weight, c * k),
          .project_bias = parts(plan.parts.project_bias, c),
          .responded = operand(if_wanted(has_sweeps(plan.products) ? tokens : 0), shape.hidden).data,
          .sliced_expand_bias = parts(fused ? 0 : plan.parts.expand_bias, k),
          .library = carver.take_bytes(fused ? 0 : kLibraryWorkspaceBytes)};
}

}  // namespace nearlight::convnext
