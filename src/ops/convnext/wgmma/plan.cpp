#include "ops/convnext/wgmma/plan.hpp"

#include <algorithm>

namespace nearlight::convnext::wgmma {

int tile_channels(const Shape& shape) {
  if (shape.channels <= kNarrowChannels) return std::max(round_up(shape.channels, 32), 64);
  // Every tile repeats the prologue, so fewer tiles count for more than less padding.
  return ceil_div(shape.channels, 192) == ceil_div(shape.channels, 256) ? 192 : 256;
}

bool pays(const Shape& shape) {
  if (is_narrow(shape)) return true;
  constexpr int kFewestTiles = 64;
  const std::int64_t tiles = std::int64_t{ceil_div(shape.tokens(), kWideTokens)} * channel_tiles_of(shape);
  const bool fills_pieces = shape.sample_tokens() >= pieces_of(shape).per_sample * (kPieceTokens * 4 / 5);
  return tiles >= kFewestTiles && (fills_pieces || channel_tiles_of(shape) <= 2);
}

NarrowRuns NarrowRuns::of(const Shape& shape, int tiles_at_once, int multiprocessors) {
  const int per_sample = ceil_div(shape.sample_tokens(), kGroupTokens);
  const int jobs = ceil_div(shape.batch * per_sample, tiles_at_once);
  const int rounds = ceil_div(jobs, multiprocessors);
  return {per_sample, rounds, ceil_div(jobs, rounds)};
}

// One wave of blocks, since each further split writes and reads all of dW2. Samples are cut only where that
// evens out the splits by more than the step that ends each slice.
WeightSplits WeightSplits::of(const Shape& shape, int multiprocessors) {
  constexpr int kMostSliceChunks = 4096;  // so that adding a slice to a count of tokens cannot overflow
  const int most = std::max(multiprocessors / (hidden_tiles(shape) * channel_tiles_of(shape)), 1);
  const int chunks = ceil_div(shape.sample_tokens(), kGroupTokens);
  const auto cut_into = [&](int parts) {
    const SampleSlices slices = SampleSlices::of(shape, ceil_div(chunks, parts) * kGroupTokens);
    const int all = shape.batch * slices.per_sample;
    const int per_split = std::min(ceil_div(all, most), kMostSlicesPerSplit);
    return WeightSplits{slices, per_split, ceil_div(all, per_split)};
  };
  const auto cost = [&](const WeightSplits& splits) {
    return static_cast<std::int64_t>(splits.slices_per_split) * ceil_div(splits.count, most) *
           (splits.slices.tokens / kGroupTokens + 1);
  };
  const int fewest = ceil_div(chunks, kMostSliceChunks);
  WeightSplits best = cut_into(fewest);
  for (int parts = fewest + 1; parts <= std::min(chunks, most); ++parts) {
    if (const WeightSplits splits = cut_into(parts); cost(splits) < cost(best)) best = splits;
  }
  return best;
}

ForwardCall lay_out(const ForwardProblem& problem, const DeviceProperties& device, WorkspaceCarver& carver) {
  const Shape& shape = problem.shape;
  ForwardPlan plan = plan_problem(problem, device, Products::wgmma);
  plan.slices = pieces_of(shape);
  plan.stores_expanded = !is_narrow(shape);
  ForwardCall call{{problem, plan, carve_scratch(carver, problem, plan)}, device.multiprocessors};
  const auto take = [&](int rows, int columns) -> void* {
    return take_operand(carver, problem.dtype, rows, columns).data;
  };
  if (!adds_residual(problem)) call.scratch.branch = take(shape.tokens(), shape.channels);
  if (is_narrow(shape)) return call;
  // Where several tiles would each repeat GELU, writing A beside Z costs less.
  call.stores_activated = !problem.saves || channel_tiles_of(shape) > 1;
  if (call.stores_activated)
    call.activated = problem.saves ? take(shape.tokens(), shape.hidden) : call.scratch.expanded;
  call.response_offsets = take(shape.batch, round_up(shape.hidden, 64));
  return call;
}

BackwardCall lay_out(const BackwardProblem& problem, const DeviceProperties& device,
                     WorkspaceCarver& carver) {
  const Shape& shape = problem.shape;
  const WeightSplits splits = WeightSplits::of(shape, device.multiprocessors);
  const SampleSlices branch_slices = slices_for_sweeps(over_channels(shape), device);
  const NarrowRuns runs = NarrowRuns::of(shape, kNarrowGradientGroups, device.multiprocessors);
  BackwardPlan plan = plan_problem(problem, device, Products::wgmma);
  plan.parts = {.s_per_sample = splits.slices.per_sample * channel_tiles_of(shape),
                .project_weight = splits.count,
                .expand_bias = is_narrow(shape) ? runs.blocks * kNarrowGradientWarps
                                                : shape.batch * pieces_of(shape).per_sample,
                .project_bias = shape.batch * branch_slices.per_sample};
  BackwardCall call{{problem, plan, carve_scratch(carver, problem, plan)},
                    device.multiprocessors,
                    splits,
                    branch_slices,
                    runs};
  // Always there, since a size query cannot tell whether GRN is.
  auto* const peaks = carver.take<unsigned>(shape.batch);
  if (problem.parameters.has_grn()) call.scratch.sample_peaks = peaks;
  if (is_narrow(shape)) call.scratch.folded_expand_bias = carver.take<float>(shape.hidden);
  return call;
}

}  // namespace nearlight::convnext::wgmma
