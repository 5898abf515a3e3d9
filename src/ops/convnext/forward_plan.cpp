#include "ops/convnext/forward_plan.hpp"

namespace nearlight::convnext {
namespace {

// Where tiles of one sample would be a fifth empty. A narrow block waits for memory, and cannot afford the
// sweep.
bool spanning_pays(const Shape& shape) {
  const std::int64_t tokens = shape.sample_tokens();
  return channel_tiles(shape) > 1 && 4 * round_up(tokens, kForwardRows) > 5 * tokens;
}

}  // namespace

ForwardPlan plan_forward(const Shape& shape, const DeviceProperties& device, Products products) {
  return {.products = products,
          .slices = products == Products::fused ? SampleSlices::of(shape, kForwardRows)
                                                : slices_for_sweeps(shape, device)};
}

ForwardPlan plan_problem(const ForwardProblem& problem, const DeviceProperties& device, Products products) {
  ForwardPlan plan = plan_forward(problem.shape, device, products);
  if (products == Products::fused && spanning_pays(problem.shape)) {
    plan.spans_samples = true;
    plan.slices = slices_for_sweeps(problem.shape, device);
  }
  plan.sliding = SlidingNorm::plan(problem, device);
  return plan;
}

bool library_writes_y(const ForwardProblem& problem) {
  return !problem.sample_scale.given && problem.parameters.layer_scale == nullptr &&
         problem.x.layout == Layout::nhwc && problem.y.layout == Layout::nhwc;
}

ForwardScratch carve_scratch(WorkspaceCarver& carver, const ForwardProblem& problem,
                             const ForwardPlan& plan) {
  const Shape& shape = problem.shape;
  const std::int64_t features = static_cast<std::int64_t>(shape.batch) * shape.hidden;
  const auto per_token = [&](int columns) -> void* {
    return take_operand(carver, problem.dtype, shape.tokens(), columns).data;
  };
  const auto layer = [&](int outputs, int inputs) {
    return FoldedLayer{take_operand(carver, problem.dtype, outputs, inputs, plan.products),
                       carver.take<float>(outputs), take_operand(carver, problem.dtype, 1, outputs).data};
  };
  ForwardScratch scratch{
      .normalized = problem.saves ? problem.normalized : per_token(shape.channels),
      .rstd = problem.saves ? problem.rstd : carver.take<float>(shape.tokens()),
      .expanded = problem.saves || !plan.stores_expanded ? problem.expanded : per_token(shape.hidden),
      .global_norm = problem.saves ? problem.global_norm : carver.take<float>(features),
      .expand = layer(shape.hidden, shape.channels),
      .project = layer(shape.channels, shape.hidden),
      .groups_done = carver.take<unsigned>(depthwise_tiles(shape)),
      .square_parts = carver.take<float>(features * plan.slices.per_sample),
      .response = carver.take<float>(features),
      .square_scales = carver.take<float>(shape.hidden)};
  if (has_sweeps(plan.products)) {
    scratch.responded = problem.saves ? per_token(shape.hidden) : scratch.expanded;
    // Always there, since a size query cannot tell whether a layer scale is.
    scratch.branch = problem.saves ? per_token(shape.channels) : scratch.normalized;
    scratch.library = carver.take_bytes(kLibraryWorkspaceBytes);
  }
  return scratch;
}

}  // namespace nearlight::convnext
