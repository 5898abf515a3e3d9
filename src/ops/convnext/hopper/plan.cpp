#include "ops/convnext/hopper/plan.hpp"

#include <algorithm>
#include <initializer_list>

namespace nearlight::convnext::hopper {
namespace {

bool has_planar_pairs(const BackwardProblem& problem) {
  return problem.grad_y.layout == Layout::nchw && problem.x.layout == Layout::nchw &&
         problem.grad_x.layout == Layout::nchw && problem.shape.width % 2 == 0;
}

// Padding then less than doubles the pixels, and 32 bits count both them and the planes.
bool suits_strips(const BackwardProblem& problem) {
  constexpr int kMostTokens = 1 << 27;
  const Shape& shape = problem.shape;
  return has_planar_pairs(problem) && 2 * shape.width > kStripPixels && shape.width <= kWidestStripImage &&
         shape.tokens() <= kMostTokens;
}

Plan plan_tiles(const Shape& shape, int sample_tiles, int worker_tiles) {
  Plan plan{.sample_tiles = sample_tiles, .tiles = shape.batch * sample_tiles, .worker_tiles = worker_tiles};
  plan.workers = ceil_div(plan.tiles, plan.worker_tiles);
  plan.per_sample = SmallDivisor::of(plan.sample_tiles);
  plan.per_worker = SmallDivisor::of(plan.worker_tiles);
  plan.per_plane = SmallDivisor::of(shape.sample_tokens());
  plan.per_row = SmallDivisor::of(shape.width);
  plan.per_height = SmallDivisor::of(shape.height);
  return plan;
}

}  // namespace

bool has_served_shape(const BackwardProblem& problem) {
  const Shape& shape = problem.shape;
  const bool reads_planes =
      problem.grad_y.layout == Layout::nchw || problem.normalized.layout == Layout::nchw;
  return problem.dtype == DType::f32 && shape.channels == kChannels && shape.hidden == kHidden &&
         shape.has_standard_filter() && problem.norm == Norm::layer && problem.wants_all() &&
         (!reads_planes || shape.sample_tokens() % 4 == 0);
}

bool serves(const BackwardProblem& problem) {
  const ParameterPointers<const float>& parameters = problem.parameters;
  if (!has_served_shape(problem) || !parameters.has_grn() || parameters.layer_scale != nullptr) return false;
  return std::ranges::all_of(
      std::initializer_list{parameters.expand_weight, parameters.project_weight, problem.global_norm},
      [](const float* data) { return reinterpret_cast<std::uintptr_t>(data) % 16 == 0; });
}

Plan plan_backward(const BackwardProblem& problem, const DeviceProperties& device, int resident_workers) {
  const Shape& shape = problem.shape;
  const int sample_tiles = ceil_div(shape.sample_tokens(), kTileTokens);
  Plan plan = plan_tiles(shape, sample_tiles, ceil_div(shape.batch * sample_tiles, resident_workers));
  if (suits_strips(problem)) {
    plan.pitch = round_up(shape.width, kStripPixels);
    plan.strip_pixels = shape.batch * shape.height * plan.pitch;
    plan.per_pitch = SmallDivisor::of(plan.pitch);
  } else {
    plan.depthwise_workers = choose_depthwise_workers(shape, device);
  }
  return plan;
}

std::optional<Plan> plan_short_backward(const BackwardProblem& problem, const DeviceProperties& device,
                                        int workers) {
  constexpr int kLeastTokens = 32;  // shorter ranges only make more parts to add up
  const Shape& shape = problem.shape;
  const int ranges = workers / shape.batch;
  if (ranges == 0 || problem.grad_y.layout != Layout::nchw || problem.normalized.layout != Layout::nchw)
    return {};
  const int tokens = ceil_div(shape.sample_tokens(), ranges);
  if (tokens > kShortTiles * kTileTokens) return {};
  const int range_tokens = std::max(round_up(tokens, kShortUnit), kLeastTokens);
  const int range_tiles = ceil_div(range_tokens, kTileTokens);
  Plan plan = plan_tiles(shape, ceil_div(shape.sample_tokens(), range_tokens) * range_tiles, range_tiles);
  plan.range_tokens = range_tokens;
  const int row_quads = ceil_div(shape.width, kQuad);
  const int quads = shape.batch * shape.height * row_quads;
  if (has_planar_pairs(problem) && quads <= kShortQuads) {
    plan.row_quads = row_quads;
    plan.quads = quads;
    plan.per_row_quads = SmallDivisor::of(row_quads);
  } else {
    plan.depthwise_workers = choose_depthwise_workers(shape, device);
  }
  return plan;
}

Scratch carve_scratch(WorkspaceCarver& carver, const BackwardProblem& problem, const Plan& plan) {
  const auto floats = [&](std::int64_t count, std::int64_t size) { return carver.take<float>(count * size); };
  const auto depthwise_parts = [&](int size) {
    return Parts{floats(plan.depthwise_workers, size), plan.depthwise_workers};
  };
  const bool is_short = plan.is_short();
  const int meetings = plan.workers + problem.shape.batch - 1;
  return {.grad_conv = plan.has_quads() ? floats(plan.quads, std::int64_t{kQuad} * kChannels)
                                        : floats(problem.shape.tokens(), kChannels),
          .staged = floats(is_short ? 0 : plan.workers,
                           std::int64_t{kFeeds} * kFeedSlots * kTileTokens * kChannels),
          .grad_normalized =
              floats(is_short ? plan.tiles : 0, std::int64_t{kShortSlices} * kTileTokens * kChannels),
          .gates = carver.take<unsigned>(is_short ? (1 + plan.workers) * kGateSpacing : 0),
          .s = floats(meetings, kHidden),
          .t = floats(meetings, kWorkerWarps),
          .project_weight = floats(plan.workers, std::int64_t{kHidden} * kChannels),
          .expand_weight = floats(plan.workers, std::int64_t{kHidden} * kChannels),
          .project_bias = floats(plan.workers, std::int64_t{kFeeds} * kChannels),
          .expand_bias = floats(plan.workers, kHidden),
          .grn_weight = floats(plan.workers, kHidden),
          .normalized_units = floats(plan.workers, kWorkerImageWarps),
          .rounded_sums = floats(plan.workers, std::int64_t{kSlices} * kChannels),
          .unrounded_sums = floats(plan.workers, std::int64_t{kWorkerBiasParts} * kChannels),
          .grad_conv_squares = floats(plan.workers, std::int64_t{kSlices} * kChannels),
          .least_rstd = floats(plan.workers, kSlices),
          .dwconv_weight = depthwise_parts(kChannels * kFilterTaps),
          .dwconv_bias = depthwise_parts(kChannels)};
}

std::size_t most_workspace_bytes(const BackwardProblem& problem, const DeviceProperties& device) {
  Plan plan = plan_backward(problem, device, 1);
  plan.workers = std::min(plan.tiles, device.multiprocessors / kSlices);
  const std::optional<Plan> short_plan = plan_short_backward(problem, device);
  return std::max(workspace_bytes(problem, plan), short_plan ? workspace_bytes(problem, *short_plan) : 0);
}

}  // namespace nearlight::convnext::hopper
