#include "ops/convnext/portable/forward.hpp"

#include <fmt/format.h>

#include "ops/convnext/portable/forward_steps.hpp"
#include "ops/convnext/portable/separate_product.hpp"

namespace nearlight::convnext::gpu {
namespace {

void fused_products(const ForwardCall& call, StreamView stream) {
  launch_expand(call, stream);
  if (call.plan.spans_samples && call.problem.parameters.has_grn()) launch_square_sums(call, stream);
  launch_global_response(call, stream);
  launch_project(call, stream);
}

void separate_products(const ForwardCall& call, StreamView stream) {
  const ForwardProblem& problem = call.problem;
  const ForwardScratch& scratch = call.scratch;
  const auto product_of = [&](const void* input, const FoldedLayer& layer, void* result) {
    return cuda::LibraryProduct{cuda::Depth::along_rows, problem.shape.tokens(), layer.weight.rows,
                                layer.weight.columns,    problem.dtype,          input,
                                layer.weight.data,       problem.dtype,          result};
  };
  cuda::LibraryProduct expand = product_of(scratch.normalized, scratch.expand, scratch.expanded);
  expand.bias = scratch.expand.rounded_bias;
  run_separately(call, expand, stream);
  if (problem.parameters.has_grn()) launch_square_sums(call, stream);
  launch_global_response(call, stream);
  launch_respond(call, stream);

  if (!library_writes_y(problem)) {
    run_separately(call, product_of(scratch.responded, scratch.project, scratch.branch), stream);
    launch_add_residual(call, stream);
    return;
  }
  cuda::LibraryProduct project = product_of(scratch.responded, scratch.project, problem.y.data);
  project.result_dtype = problem.y.dtype;
  project.bias = problem.y.dtype == DType::f32 ? scratch.project.bias : scratch.project.rounded_bias;
  project.addend = problem.x.data;
  run_separately(call, project, stream);
}

}  // namespace

std::string tiles_of(const ForwardPlan& plan) {
  return fmt::format("{} slices a sample", plan.slices.per_sample);
}

void launch_first_steps(const ForwardCall& call, StreamView stream) {
  const ForwardProblem& problem = call.problem;
  launch_fold_layers(call, stream);
  if (call.plan.sliding.warps > 0) {
    launch_sliding_norm(call, stream);
    if (!call.plan.sliding.normalises(problem)) launch_token_norm(call, stream);
  } else if (problem.shape.has_standard_filter() && problem.x.layout == Layout::nchw &&
             problem.norm == Norm::layer) {
    launch_depthwise_norm(call, stream);
  } else {
    launch_filter_image(call, stream);
    launch_token_norm(call, stream);
  }
}

void forward_as_planned(const ForwardProblem& problem, const ForwardPlan& plan, const Context& context) {
  WorkspaceCarver carver(context.workspace);
  const ForwardCall call{.problem = problem, .plan = plan, .scratch = carve_scratch(carver, problem, plan)};
  launch_first_steps(call, context.stream);
  if (plan.products == Products::fused) {
    fused_products(call, context.stream);
  } else {
    separate_products(call, context.stream);
  }
}

}  // namespace nearlight::convnext::gpu
