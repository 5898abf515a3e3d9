// The backward pass in one OpenMP region, each thread multiplying tiles of its own. With G = scale·dy:
//   1. D = (G·λ) W2    s = Σ_tokens D·A    dβ += Σ D    dW2 += Gᵀ(A·κ + β)
//   2. q from s        dZ = (D·κ + A·q)·gelu′(Z), in D's place        dW1 += dZᵀ (x̂·wl + bl)
//   3. e = dZ W1, in G's place        dwl += Σ e·x̂        dbl += Σ e        du from e
//   4. dx and dWd from du
// Without GRN, 1 and 2 are one step. The affine steps go on the tokens, since a small batch has far fewer of
// those than the weights have rows.
#include "ops/convnext/cpu/backward.hpp"

#include <omp.h>

#include <array>
#include <numeric>

#include "ops/convnext/cpu/depthwise.hpp"
#include "ops/convnext/cpu/gelu.hpp"
#include "ops/convnext/cpu/gemm.hpp"
#include "ops/convnext/cpu/image.hpp"
#include "ops/convnext/cpu/parameter_gradients.hpp"
#include "ops/convnext/cpu/plan.hpp"
#include "ops/convnext/cpu/pointwise.hpp"
#include "ops/cpu/fork.hpp"
#include "ops/cpu/serial_blas.hpp"

namespace nearlight::convnext::cpu {
namespace {

static_assert(kDepthwiseTileFloats <= kTileRows * kTileColumns);

// One thread's view of a round of samples. Every thread of the region makes one and runs it.
class BackwardRound {
 public:
  BackwardRound(const BackwardProblem& problem, const Plan& plan, const Scratch& scratch, Range samples)
      : problem_(problem),
        plan_(plan),
        scratch_(scratch),
        samples_(samples),
        c_(problem.shape.channels),
        k_(problem.shape.hidden),
        sample_tokens_(problem.shape.sample_tokens()),
        first_token_(samples.begin * sample_tokens_),
        rows_{0, samples.size() * sample_tokens_},
        expanded_(static_cast<const float*>(problem.expanded) + first_token_ * k_),
        global_norm_(has_grn() ? problem.global_norm + samples.begin * k_ : nullptr),
        normalized_(problem.normalized.layout == Layout::nhwc
                        ? static_cast<const float*>(problem.normalized.data) + first_token_ * c_
                        : scratch.normalized),
        tile_(scratch.tiles + omp_get_thread_num() * kTileRows * kTileColumns) {}

  void run() const {
    constexpr std::int64_t kGatherRows = 32;
#pragma omp for nowait
    for (std::int64_t sample = 0; sample < samples_.size(); ++sample) prepare_sample(sample);
#pragma omp for
    for (std::int64_t block = 0; block < ceil_div(rows_.size(), kGatherRows); ++block) {
      gather(rows_.block(block, kGatherRows));
    }
    if (has_grn()) {
#pragma omp for schedule(dynamic)
      for (std::int64_t job = 0; job < plan_.hidden.jobs(); ++job) through_projection(job);
#pragma omp for
      for (std::int64_t sample = 0; sample < samples_.size(); ++sample) through_grn(sample);
    }
#pragma omp for schedule(dynamic)
    for (std::int64_t job = 0; job < plan_.hidden.jobs(); ++job) through_gelu(job);
#pragma omp for schedule(dynamic)
    for (std::int64_t job = 0; job < plan_.channels.jobs(); ++job) through_expansion(job);
#pragma omp for
    for (std::int64_t row = 0; row < rows_.size(); ++row) {
      norm_backward(problem_.norm, normalized_ + row * c_, problem_.parameters.norm_weight,
                    problem_.rstd(static_cast<int>(first_token_ + row)), scratch_.branch + row * c_, c_);
    }
#pragma omp for schedule(dynamic)
    for (std::int64_t job = 0; job < plan_.depthwise.jobs(); ++job) through_depthwise(job);
  }

 private:
  // The first round is the largest, so in it every job has rows and starts its sums.
  [[nodiscard]] bool is_first() const { return samples_.begin == 0; }

  [[nodiscard]] bool has_grn() const { return problem_.parameters.has_grn(); }

  [[nodiscard]] float* weight_sum(float* result, float* parts, std::int64_t group) const {
    return group == 0 ? result : parts + (group - 1) * c_ * k_;
  }

  void prepare_sample(std::int64_t sample) const {
    if (!has_grn()) {
      std::fill_n(scratch_.kappa + sample * k_, k_, 1.0F);
      std::fill_n(scratch_.q + sample * k_, k_, 0.0F);
      return;
    }
    const float* g = global_norm_ + sample * k_;
    const float m =
        static_cast<float>(std::accumulate(g, g + k_, 0.0) / static_cast<double>(k_)) + problem_.grn_eps;
    scratch_.grn_mean[sample] = m;
    for (std::int64_t k = 0; k < k_; ++k) {
      scratch_.kappa[sample * k_ + k] = 1 + problem_.parameters.grn_weight[k] * (g[k] / m);
    }
  }

  void gather(Range rows) const {
    const Range tokens{first_token_ + rows.begin, first_token_ + rows.end};
    gather_rows(problem_.grad_y, problem_.shape, tokens, problem_.sample_scale,
                scratch_.branch + rows.begin * c_);
    if (problem_.normalized.layout == Layout::nchw) {
      gather_rows(problem_.normalized, problem_.shape, tokens, {}, scratch_.normalized + rows.begin * c_);
    }
    for (std::int64_t row = rows.begin; problem_.wants_parameters() && row < rows.end; ++row) {
      apply_affine(normalized_ + row * c_, problem_.parameters.norm_weight, scratch_.norm_bias,
                   scratch_.affine + row * c_, c_);
    }
    const float* lambda = problem_.parameters.layer_scale;
    for (std::int64_t row = rows.begin; lambda != nullptr && row < rows.end; ++row) {
      for (std::int64_t c = 0; c < c_; ++c)
        scratch_.scaled_branch[row * c_ + c] = scratch_.branch[row * c_ + c] * lambda[c];
    }
  }

  // D for a tile, in dZ's place.
  [[nodiscard]] Matrix<float> unproject(Range tile, Range block) const {
    float* scaled = problem_.parameters.layer_scale == nullptr ? scratch_.branch : scratch_.scaled_branch;
    const Matrix<float> d = part_of(scratch_.hidden, k_, tile, block);
    multiply(part_of(scaled, c_, tile, {0, c_}),
             part_of(problem_.parameters.project_weight, k_, {0, c_}, block), d);
    return d;
  }

  // The thread's tile holds what the second layer multiplied.
  void add_project_weight_gradient(std::int64_t job, Range tile) const {
    if (!problem_.wants_parameters()) return;
    const Range block = plan_.hidden.columns_of(job);
    float* sum = weight_sum(problem_.grad.project_weight, scratch_.project_parts, plan_.hidden.group_of(job));
    add_transposed_product(part_of(scratch_.branch, c_, tile, {0, c_}), own_tile(tile, block),
                           part_of(sum, k_, {0, c_}, block),
                           is_first() && tile.begin == plan_.hidden.rows_of(job, rows_).begin);
  }

  [[nodiscard]] Matrix<float> own_tile(Range tile, Range block) const {
    return {tile_, tile.size(), block.size(), block.size()};
  }

  void through_projection(std::int64_t job) const {
    const std::int64_t group = plan_.hidden.group_of(job);
    const Range rows = plan_.hidden.rows_of(job, rows_);
    const Range block = plan_.hidden.columns_of(job);
    double* beta_sum = scratch_.grn_bias + group * k_ + block.begin;
    if (is_first()) std::fill_n(beta_sum, block.size(), 0.0);
    std::array<float, kTileColumns> beta{};
    for (std::int64_t i = 0; i < block.size(); ++i)
      beta[i] = problem_.grn_bias(static_cast<int>(block.begin + i));
    for_each_tile(rows, [&](Range tile) {
      const Matrix<float> d = unproject(tile, block);
      for (std::int64_t row = tile.begin; row < tile.end; ++row) {
        float* activations = own_tile(tile, block).row(row - tile.begin);
        gelu(problem_.gelu, expanded_ + row * k_ + block.begin, activations, block.size());
        const std::int64_t sample = row / sample_tokens_;
        double* s = scratch_.s_parts + (sample + group) * k_ + block.begin;
        if (row == rows.begin || row % sample_tokens_ == 0) std::fill_n(s, block.size(), 0.0);
        add_affine_gradients(d.row(row - tile.begin), activations, s, beta_sum, block.size());
        apply_affine(activations, scratch_.kappa + sample * k_ + block.begin, beta.data(), activations,
                     block.size());
      }
      add_project_weight_gradient(job, tile);
    });
  }

  void through_grn(std::int64_t sample) const {
    double* s = scratch_.s + sample * k_;
    add_sample_parts(problem_.shape, plan_.hidden, rows_, sample, scratch_.s_parts, s);
    const float* gamma = problem_.parameters.grn_weight;
    const float* g = global_norm_ + sample * k_;
    const float m = scratch_.grn_mean[sample];
    double t_sum = 0;
    for (std::int64_t k = 0; k < k_; ++k) t_sum += gamma[k] * s[k] * g[k];
    const auto mean_t = static_cast<float>(t_sum / m / m / static_cast<double>(k_));
    for (std::int64_t k = 0; k < k_; ++k) {
      scratch_.q[sample * k_ + k] =
          problem_.activation_factor(static_cast<float>(gamma[k] * s[k]), g[k], m, mean_t);
    }
  }

  void add_grn_weight_gradient(Range block) const {
    if (is_first()) std::fill_n(scratch_.grn_weight + block.begin, block.size(), 0.0);
    for (std::int64_t sample = 0; sample < samples_.size(); ++sample) {
      const float m = scratch_.grn_mean[sample];
      for (std::int64_t k = block.begin; k < block.end; ++k) {
        scratch_.grn_weight[k] += global_norm_[sample * k_ + k] / m * scratch_.s[sample * k_ + k];
      }
    }
  }

  void through_gelu(std::int64_t job) const {
    const std::int64_t group = plan_.hidden.group_of(job);
    const Range rows = plan_.hidden.rows_of(job, rows_);
    const Range block = plan_.hidden.columns_of(job);
    float* sum = weight_sum(problem_.grad.expand_weight, scratch_.expand_parts, group);
    double* bias_sum = scratch_.expand_bias + group * k_ + block.begin;
    std::array<float, kTileColumns> slopes{};
    if (is_first()) std::fill_n(bias_sum, block.size(), 0.0);
    if (group == 0 && has_grn() && problem_.wants_parameters()) add_grn_weight_gradient(block);
    for_each_tile(rows, [&](Range tile) {
      const Matrix<float> d = has_grn() ? part_of(scratch_.hidden, k_, tile, block) : unproject(tile, block);
      for (std::int64_t row = tile.begin; row < tile.end; ++row) {
        const std::int64_t factors = row / sample_tokens_ * k_ + block.begin;
        float* activations = own_tile(tile, block).row(row - tile.begin);
        gelu_with_slope(problem_.gelu, expanded_ + row * k_ + block.begin, activations, slopes.data(),
                        block.size());
        form_expanded_gradient(activations, slopes.data(), scratch_.kappa + factors, scratch_.q + factors,
                               d.row(row - tile.begin), bias_sum, block.size());
      }
      if (!has_grn()) add_project_weight_gradient(job, tile);
      if (!problem_.wants_parameters()) return;
      add_transposed_product(d, part_of(scratch_.affine, c_, tile, {0, c_}), part_of(sum, c_, block, {0, c_}),
                             is_first() && tile.begin == rows.begin);
    });
  }

  void through_expansion(std::int64_t job) const {
    const Range block = plan_.channels.columns_of(job);
    double* sums = scratch_.norm_sums + plan_.channels.group_of(job) * 2 * c_ + block.begin;
    if (is_first()) {
      std::fill_n(sums, block.size(), 0.0);
      std::fill_n(sums + c_, block.size(), 0.0);
    }
    for_each_tile(plan_.channels.rows_of(job, rows_), [&](Range tile) {
      multiply(part_of(scratch_.hidden, k_, tile, {0, k_}),
               part_of(problem_.parameters.expand_weight, c_, {0, k_}, block),
               part_of(scratch_.branch, c_, tile, block));
      if (!problem_.wants_parameters()) return;
      for (std::int64_t row = tile.begin; row < tile.end; ++row) {
        const std::int64_t first = row * c_ + block.begin;
        add_affine_gradients(scratch_.branch + first, normalized_ + first, sums, sums + c_, block.size());
      }
    });
  }

  void through_depthwise(std::int64_t job) const {
    const Range block = plan_.depthwise.columns_of(job);
    const int count = depthwise_sums(problem_.shape);
    double* sums = scratch_.depthwise_sums + plan_.depthwise.group_of(job) * count * c_;
    for (int sum = 0; is_first() && sum < count; ++sum) {
      std::fill_n(sums + sum * c_ + block.begin, block.size(), 0.0);
    }
    const Range image_rows = plan_.depthwise.rows_of(job, {0, samples_.size() * problem_.shape.pixel_rows()});
    depthwise_backward(problem_, {.tokens = scratch_.branch,
                                  .first_sample = samples_.begin,
                                  .image_rows = image_rows,
                                  .channels = block,
                                  .sums = sums,
                                  .tile = tile_});
  }

  const BackwardProblem& problem_;
  const Plan& plan_;
  const Scratch& scratch_;
  Range samples_;
  std::int64_t c_;
  std::int64_t k_;
  std::int64_t sample_tokens_;
  std::int64_t first_token_;
  Range rows_;
  const float* expanded_;
  const float* global_norm_;
  const float* normalized_;
  float* tile_;
};

}  // namespace

std::size_t backward_workspace_bytes(const BackwardProblem& problem, const DeviceProperties& /*device*/) {
  WorkspaceCarver counter;
  carve_scratch(problem, make_plan(problem.shape, omp_get_max_threads(), Direction::backward), counter);
  return counter.used_bytes();
}

void backward(const BackwardProblem& problem, const DeviceProperties& /*device*/, const Context& context) {
  const Plan plan = make_plan(problem.shape, omp_get_max_threads(), Direction::backward);
  WorkspaceCarver carver(context.workspace);
  const Scratch scratch = carve_scratch(problem, plan, carver);
  const Range batch{0, problem.shape.batch};
  for (int c = 0; c < problem.shape.channels; ++c) scratch.norm_bias[c] = problem.norm_bias(c);
  const ForkGuard no_fork;
  const SerialBlasScope serial_blas;
#pragma omp parallel num_threads(plan.threads)
  {
    for (std::int64_t round = 0; round < ceil_div(batch.size(), plan.round_samples); ++round) {
      BackwardRound(problem, plan, scratch, batch.block(round, plan.round_samples)).run();
    }
    if (problem.wants_parameters()) finish_parameter_gradients(problem, plan, scratch);
  }
}

}  // namespace nearlight::convnext::cpu
