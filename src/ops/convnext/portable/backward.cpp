#include "ops/convnext/portable/backward.hpp"

#include <fmt/format.h>

#include "ops/convnext/portable/backward_steps.hpp"
#include "ops/convnext/portable/separate_product.hpp"

namespace nearlight::convnext::gpu {
namespace {

void fused_products(const BackwardCall& call, StreamView stream) {
  if (sums_projection(call.problem)) launch_project_weight_gradient(call, stream);
  launch_grn_gradient(call, stream);
  launch_grad_expanded(call, stream);
  launch_grad_conv(call, stream);
  if (!call.plan.fuses_norm(call.problem)) launch_norm_gradient(call, stream);
  if (call.problem.wants_parameters()) launch_expand_weight_gradient(call, stream);
}

void separate_products(const BackwardCall& call, StreamView stream) {
  using cuda::OperandMatrix;
  const BackwardScratch& scratch = call.scratch;
  const DType dtype = call.problem.dtype;
  const auto multiply = [&](const cuda::LibraryProduct& product) { run_separately(call, product, stream); };
  const auto per_token = [&](const OperandMatrix& tokens, const OperandMatrix& weight, void* result) {
    multiply({cuda::Depth::along_rows, tokens.rows, weight.rows, weight.columns, dtype, tokens.data,
              weight.data, dtype, result});
  };
  const auto over_tokens = [&](const OperandMatrix& left, const OperandMatrix& right, float* result) {
    multiply({cuda::Depth::down_columns, left.columns, right.columns, left.rows, dtype, left.data, right.data,
              DType::f32, result});
  };
  per_token(scratch.grad_branch, scratch.project_weight_t, scratch.grad_expanded.data);
  launch_response_sums(call, stream);
  launch_grn_gradient(call, stream);
  launch_activation_gradient(call, stream);
  if (call.problem.wants_parameters()) {
    over_tokens(scratch.grad_branch,
                as_operand(scratch.responded, scratch.grad_expanded.rows, scratch.grad_expanded.columns),
                scratch.project_weight.values);
    over_tokens(scratch.grad_expanded, scratch.normalized, scratch.expand_weight.values);
  }
  per_token(scratch.grad_expanded, scratch.expand_weight_t, scratch.grad_conv);
  launch_norm_gradient(call, stream);
}

}  // namespace

std::string tiles_of(const BackwardPlan& plan) {
  if (plan.products != Products::fused) return fmt::format("{} slices a sample", plan.slices.per_sample);
  return fmt::format("tiles of {} tokens for dZ and {} for du", static_cast<int>(plan.grad_expanded_tile),
                     static_cast<int>(plan.grad_conv_tile));
}

void launch_last_steps(const BackwardCall& call, StreamView stream) {
  const BackwardProblem& problem = call.problem;
  if (call.plan.sliding.workers > 0 && (problem.wants_input() || problem.wants_filter())) {
    launch_sliding_gradient(call, stream);
  } else if (fuses_depthwise(problem)) {
    launch_depthwise_gradient(call, stream);
  } else {
    if (problem.wants_input()) launch_filter_image(call, stream);
    if (problem.wants_filter()) launch_filter_gradient(call, stream);
  }
  if (!problem.wants_parameters()) return;
  launch_finish(call, stream);
  launch_last_sums(call, stream);
}

void backward_as_planned(const BackwardProblem& problem, const BackwardPlan& plan, const Context& context) {
  WorkspaceCarver carver(context.workspace);
  const BackwardCall call{.problem = problem, .plan = plan, .scratch = carve_scratch(carver, problem, plan)};
  launch_prepare(call, context.stream);
  if (plan.products == Products::fused) {
    fused_products(call, context.stream);
  } else {
    separate_products(call, context.stream);
  }
  launch_last_steps(call, context.stream);
}

}  // namespace nearlight::convnext::gpu
