#include "ops/convnext/cpu/parameter_gradients.hpp"

#include "ops/convnext/cpu/depthwise.hpp"
#include "ops/convnext/cpu/simd.hpp"

namespace nearlight::convnext::cpu {
namespace {

double sum_parts(const double* first, std::int64_t parts, std::int64_t stride) {
  double sum = 0;
  for (std::int64_t part = 0; part < parts; ++part) sum += first[part * stride];
  return sum;
}

// Adds the other groups' parts to a row of a weight's gradient.
NEARLIGHT_INLINE void add_parts(const BackwardProblem& problem, const Plan& plan, const float* parts,
                                std::int64_t offset, float* row, std::int64_t count) {
  const std::int64_t stride = std::int64_t{problem.shape.channels} * problem.shape.hidden;
  for (std::int64_t part = 0; part < plan.hidden.groups - 1; ++part) {
    for (std::int64_t i = 0; i < count; ++i) row[i] += parts[part * stride + offset + i];
  }
}

void finish_channel(const BackwardProblem& problem, const Plan& plan, const Scratch& scratch,
                    std::int64_t c) {
  const std::int64_t channels = problem.shape.channels;
  const auto total = [&](int sum) {
    return static_cast<float>(sum_parts(scratch.depthwise_sums + sum * channels + c, plan.depthwise.groups,
                                        depthwise_sums(problem.shape) * channels));
  };
  problem.grad.project_bias[c] = total(kSumOfBranch);
  const auto norm_total = [&](int sum) {
    return static_cast<float>(
        sum_parts(scratch.norm_sums + sum * channels + c, plan.channels.groups, 2 * channels));
  };
  problem.grad.norm_weight[c] = norm_total(0);
  problem.grad.norm_bias[c] = norm_total(1);
  if (!problem.wants_filter()) return;
  const int taps = problem.shape.filter.taps();
  for (int tap = 0; tap < taps; ++tap) problem.grad.dwconv_weight[c * taps + tap] = total(kFirstTapSum + tap);
  problem.grad.dwconv_bias[c] = total(kSumOfDu);
}

// A row of dW2. With a layer scale, dλ = Σ_k W2·dW2 + b2·db2, and then dW2 and db2 get their factor λ.
NEARLIGHT_VECTORISED void finish_projection(const BackwardProblem& problem, const Plan& plan,
                                            const Scratch& scratch, std::int64_t c) {
  const std::int64_t hidden = problem.shape.hidden;
  float* grad = problem.grad.project_weight + c * hidden;
  add_parts(problem, plan, scratch.project_parts, c * hidden, grad, hidden);
  if (problem.parameters.layer_scale == nullptr) return;
  const float lambda = problem.parameters.layer_scale[c];
  const float* weight = problem.parameters.project_weight + c * hidden;
  constexpr int kLanes = 8;
  double sums[kLanes] = {problem.parameters.project_bias[c] * problem.grad.project_bias[c]};
  for (std::int64_t first = 0; first < hidden; first += kLanes) {
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) {
      sums[lane] += weight[first + lane] * grad[first + lane];
      grad[first + lane] *= lambda;
    }
  }
  problem.grad.layer_scale[c] = static_cast<float>(sum_parts(sums, kLanes, 1));
  problem.grad.project_bias[c] *= lambda;
}

NEARLIGHT_VECTORISED void finish_hidden_channel(const BackwardProblem& problem, const Plan& plan,
                                                const Scratch& scratch, std::int64_t k) {
  const std::int64_t channels = problem.shape.channels;
  const auto total = [&](const double* parts) {
    return static_cast<float>(sum_parts(parts + k, plan.hidden.groups, problem.shape.hidden));
  };
  add_parts(problem, plan, scratch.expand_parts, k * channels, problem.grad.expand_weight + k * channels,
            channels);
  problem.grad.expand_bias[k] = total(scratch.expand_bias);
  if (!problem.parameters.has_grn()) return;
  problem.grad.grn_weight[k] = static_cast<float>(scratch.grn_weight[k]);
  problem.grad.grn_bias[k] = total(scratch.grn_bias);
}

}  // namespace

void finish_parameter_gradients(const BackwardProblem& problem, const Plan& plan, const Scratch& scratch) {
#pragma omp for nowait
  for (std::int64_t c = 0; c < problem.shape.channels; ++c) {
    finish_channel(problem, plan, scratch, c);
    finish_projection(problem, plan, scratch, c);
  }
#pragma omp for nowait
  for (std::int64_t k = 0; k < problem.shape.hidden; ++k) finish_hidden_channel(problem, plan, scratch, k);
}

}  // namespace nearlight::convnext::cpu
