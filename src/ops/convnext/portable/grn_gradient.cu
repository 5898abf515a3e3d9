// The small step between the first two passes. A block takes a sample: it adds up s, and from it computes q
// and the sample's part of dγ. The remaining blocks add up db2.

#include "cuda/launch.cuh"
#include "cuda/ptx/grid_dependency.cuh"
#include "cuda/reduce.cuh"
#include "ops/convnext/portable/backward_steps.hpp"
#include "ops/convnext/portable/response.cuh"

namespace nearlight::convnext::gpu {
namespace {
namespace grn_gradient_kernel {

using namespace nearlight::cuda;

constexpr int kThreads = 512;

__device__ void sample_step(const BackwardCall& call, int sample) {
  const BackwardProblem& problem = call.problem;
  const int hidden = problem.shape.hidden;
  const std::int64_t first = static_cast<std::int64_t>(sample) * hidden;
  float* q = call.scratch.activation_factor + first;
  if (!problem.parameters.has_grn()) {
    for (int k = thread_index(); k < hidden; k += kThreads) q[k] = 0;
    return;
  }
  const float* g = problem.global_norm + first;
  const BackwardPlan::Rows rows = call.plan.s_rows(problem.shape, sample);
  const float* parts = call.scratch.s_parts + rows.first * hidden;
  const float m = call.scratch.mean_norm[sample];

  float t = 0;
  for_each_hidden_octet<kThreads>(hidden, [&](int k) {
    const Octet norms = load_unaligned_octet(g + k);
    const Octet gamma = load_unaligned_octet(problem.parameters.grn_weight + k);
    Octet s = sum_octets(parts + k, hidden, rows.count);
    Octet grad_gamma;
#pragma unroll
    for (int i = 0; i < Octet::kSize; ++i) {
      const float n = norms[i] / m;
      grad_gamma[i] = n * s[i];
      s[i] *= gamma[i];
      t += s[i] / m * n;
    }
    store_octet(call.scratch.grn_weight.values + first + k, grad_gamma);
    store_octet(q + k, s);
  });
  const float mean_t = sum_over_block<kThreads>(t) / static_cast<float>(hidden);
  for_each_hidden_octet<kThreads>(hidden, [&](int k) {
    const Octet norms = load_unaligned_octet(g + k);
    Octet values = load_octet(q + k);
#pragma unroll
    for (int i = 0; i < Octet::kSize; ++i)
      values[i] = problem.activation_factor(values[i], norms[i], m, mean_t);
    store_octet(q + k, values);
  });
}

__global__ void __launch_bounds__(kThreads)
    grn_gradient(const __grid_constant__ BackwardCall call, const ColumnSum project_bias) {
  if (!sums_projection(call.problem)) ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (block_index() < project_bias.blocks()) {
    project_bias.run<kThreads>(block_index());
  } else {
    ptx::wait_for_previous_kernel();
    sample_step(call, block_index() - project_bias.blocks());
  }
}

}  // namespace grn_gradient_kernel
}  // namespace

void launch_grn_gradient(const BackwardCall& call, StreamView stream) {
  using namespace grn_gradient_kernel;
  const Parts& parts = call.scratch.project_bias;
  const ColumnSum project_bias{parts.values, parts.count,
                               call.problem.wants_parameters() ? call.problem.shape.channels : 0,
                               call.problem.grad.project_bias};
  launch<grn_gradient>({"grn_gradient", stream, project_bias.blocks() + call.problem.shape.batch, kThreads},
                       call, project_bias);
}

}  // namespace nearlight::convnext::gpu
