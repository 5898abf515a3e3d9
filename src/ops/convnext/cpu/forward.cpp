// The forward pass in one OpenMP region, each thread multiplying tiles of its own:
//   1. u, in x̂'s place; then x̂, r and x̂·wl + bl
//   2. Z, A and Σ_tokens A²
//   3. g and κ; then A·κ + β, in A's place
//   4. the projection, and y
// Without GRN no token waits for another, so a thread takes a tile from x̂ to y while its cache holds it.
#include "ops/convnext/cpu/forward.hpp"

#include <omp.h>

#include <cmath>
#include <numeric>

#include "ops/convnext/cpu/depthwise.hpp"
#include "ops/convnext/cpu/gelu.hpp"
#include "ops/convnext/cpu/gemm.hpp"
#include "ops/convnext/cpu/image.hpp"
#include "ops/convnext/cpu/plan.hpp"
#include "ops/convnext/cpu/pointwise.hpp"
#include "ops/cpu/fork.hpp"
#include "ops/cpu/serial_blas.hpp"

namespace nearlight::convnext::cpu {
namespace {

// Rows count from the round's first token, and samples from its first sample.
struct ForwardScratch {
  float* normalized;     // [rows + threads, C]: x̂, unless it is saved; a tile's projection
  float* branch;         // [rows + threads, C]: x̂·wl + bl, then the projection
  float* hidden;         // [rows + threads, K]: Z, then A, then A·κ + β
  double* square_parts;  // [samples + groups, K]
  double* norms;         // [samples, K]: g², then g
  float* kappa;          // [samples, K]
  float* tiles;          // [threads, kDepthwiseTileFloats]
};

ForwardScratch carve(const ForwardProblem& problem, const Plan& plan, WorkspaceCarver& carver) {
  const std::int64_t c = problem.shape.channels;
  const std::int64_t k = problem.shape.hidden;
  const std::int64_t samples = plan.round_samples;
  const std::int64_t rows = samples * problem.shape.sample_tokens();
  return {.normalized = carver.take<float>((rows + plan.threads) * c),
          .branch = carver.take<float>((rows + plan.threads) * c),
          .hidden = carver.take<float>((rows + plan.threads) * k),
          .square_parts = carver.take<double>((samples + plan.hidden.groups) * k),
          .norms = carver.take<double>(samples * k),
          .kappa = carver.take<float>(samples * k),
          .tiles = carver.take<float>(plan.threads * kDepthwiseTileFloats)};
}

// One thread's view of a round of samples. Every thread of the region makes one and runs it.
class ForwardRound {
 public:
  ForwardRound(const ForwardProblem& problem, const Plan& plan, const ForwardScratch& scratch, Range samples)
      : problem_(problem),
        parameters_(problem.parameters),
        plan_(plan),
        scratch_(scratch),
        samples_(samples),
        c_(problem.shape.channels),
        k_(problem.shape.hidden),
        sample_tokens_(problem.shape.sample_tokens()),
        first_token_(samples.begin * sample_tokens_),
        rows_{0, samples.size() * sample_tokens_},
        normalized_(problem.saves ? static_cast<float*>(problem.normalized) + first_token_ * c_
                                  : scratch.normalized) {}

  void run() const {
#pragma omp for schedule(dynamic)
    for (std::int64_t job = 0; job < plan_.depthwise.jobs(); ++job) convolve(job);
    // Every tile copies both weights again, which a short one cannot afford.
    constexpr std::int64_t kShortestTile = 128;
    if (!parameters_.has_grn() && rows_.size() >= kShortestTile * plan_.threads) {
      run_tile_by_tile();
    } else {
      run_step_by_step();
    }
  }

 private:
  void run_tile_by_tile() const {
    const std::int64_t height =
        ceil_div(rows_.size(), round_up(ceil_div(rows_.size(), kTileRows), plan_.threads));
    const Range all_hidden{0, k_};
    const std::int64_t width = std::min(k_, kTileColumns);
    float* const own = scratch_.hidden + omp_get_thread_num() * height * width;
    float* const affine = scratch_.branch + omp_get_thread_num() * height * c_;
#pragma omp for schedule(dynamic)
    for (std::int64_t job = 0; job < ceil_div(rows_.size(), height); ++job) {
      const Range tile = rows_.block(job, height);
      const Range own_rows{0, tile.size()};
      // Unless x̂ is saved, the projection may take its place.
      float* const projected =
          scratch_.normalized + (problem_.saves ? affine - scratch_.branch : tile.begin * c_);
      const Matrix<float> branch = part_of(projected, c_, own_rows, {0, c_});
      for (std::int64_t row = 0; row < tile.size(); ++row) normalize(tile.begin + row, affine + row * c_);
      for (std::int64_t index = 0; index < ceil_div(k_, width); ++index) {
        const Range block = all_hidden.block(index, width);
        const Matrix<float> hidden = part_of(own, block.size(), own_rows, {0, block.size()});
        expand(part_of(affine, c_, own_rows, {0, c_}), block, hidden);
        for (std::int64_t row = 0; row < tile.size(); ++row)
          activate(tile.begin + row, block, hidden.row(row));
        apply_layer(hidden, part_of(parameters_.project_weight, k_, {0, c_}, block),
                    index == 0 ? parameters_.project_bias : nullptr, branch);
      }
      add_residual(tile, projected);
    }
  }

  void run_step_by_step() const {
    constexpr std::int64_t kResultRows = 32;
#pragma omp for
    for (std::int64_t row = 0; row < rows_.size(); ++row) normalize(row, scratch_.branch + row * c_);
#pragma omp for schedule(dynamic)
    for (std::int64_t job = 0; job < plan_.hidden.jobs(); ++job) expand_and_activate(job);
    if (parameters_.has_grn()) {
#pragma omp for
      for (std::int64_t sample = 0; sample < samples_.size(); ++sample) measure(sample);
#pragma omp for
      for (std::int64_t row = 0; row < rows_.size(); ++row) respond(row);
    }
#pragma omp for schedule(dynamic)
    for (std::int64_t job = 0; job < plan_.channels.jobs(); ++job) {
      for_each_tile(plan_.channels.rows_of(job, rows_),
                    [&](Range tile) { project(tile, plan_.channels.columns_of(job)); });
    }
#pragma omp for
    for (std::int64_t block = 0; block < ceil_div(rows_.size(), kResultRows); ++block)
      add_residual(rows_.block(block, kResultRows), scratch_.branch + block * kResultRows * c_);
  }

  void convolve(std::int64_t job) const {
    depthwise_forward(problem_, {.tokens = normalized_,
                                 .first_sample = samples_.begin,
                                 .image_rows = plan_.depthwise.rows_of(
                                     job, {0, samples_.size() * problem_.shape.pixel_rows()}),
                                 .channels = plan_.depthwise.columns_of(job),
                                 .sums = nullptr,
                                 .tile = scratch_.tiles + omp_get_thread_num() * kDepthwiseTileFloats});
  }

  void normalize(std::int64_t row, float* affine) const {
    const float rstd = apply_norm(problem_.norm, parameters_.norm_weight, parameters_.norm_bias,
                                  problem_.norm_eps, normalized_ + row * c_, affine, c_);
    if (problem_.saves) problem_.rstd[first_token_ + row] = rstd;
  }

  void expand(Matrix<const float> affine, Range block, Matrix<float> expanded) const {
    apply_layer(affine, part_of(parameters_.expand_weight, c_, block, {0, c_}),
                parameters_.expand_bias + block.begin, expanded);
  }

  // Turns a block of a row of Z into A.
  void activate(std::int64_t row, Range block, float* values) const {
    if (problem_.saves)
      std::copy_n(values, block.size(),
                  static_cast<float*>(problem_.expanded) + (first_token_ + row) * k_ + block.begin);
    gelu(problem_.gelu, values, values, block.size());
  }

  void expand_and_activate(std::int64_t job) const {
    const std::int64_t group = plan_.hidden.group_of(job);
    const Range rows = plan_.hidden.rows_of(job, rows_);
    const Range block = plan_.hidden.columns_of(job);
    for_each_tile(rows, [&](Range tile) {
      expand(part_of(scratch_.branch, c_, tile, {0, c_}), block, part_of(scratch_.hidden, k_, tile, block));
      for (std::int64_t row = tile.begin; row < tile.end; ++row) {
        float* a = scratch_.hidden + row * k_ + block.begin;
        activate(row, block, a);
        if (!parameters_.has_grn()) continue;
        double* squares = scratch_.square_parts + (row / sample_tokens_ + group) * k_ + block.begin;
        if (row == rows.begin || row % sample_tokens_ == 0) std::fill_n(squares, block.size(), 0.0);
        add_squares(a, squares, block.size());
      }
    });
  }

  void measure(std::int64_t sample) const {
    double* g = scratch_.norms + sample * k_;
    add_sample_parts(problem_.shape, plan_.hidden, rows_, sample, scratch_.square_parts, g);
    for (std::int64_t k = 0; k < k_; ++k) g[k] = std::sqrt(g[k]);
    const double m = std::accumulate(g, g + k_, 0.0) / static_cast<double>(k_) + problem_.grn_eps;
    for (std::int64_t k = 0; k < k_; ++k) {
      scratch_.kappa[sample * k_ + k] = static_cast<float>(1 + parameters_.grn_weight[k] * (g[k] / m));
      if (problem_.saves) problem_.global_norm[(samples_.begin + sample) * k_ + k] = static_cast<float>(g[k]);
    }
  }

  void respond(std::int64_t row) const {
    const float* kappa = scratch_.kappa + row / sample_tokens_ * k_;
    float* a = scratch_.hidden + row * k_;
    for (std::int64_t k = 0; k < k_; ++k) a[k] = a[k] * kappa[k] + parameters_.grn_bias[k];
  }

  void project(Range tile, Range block) const {
    apply_layer(part_of(scratch_.hidden, k_, tile, {0, k_}),
                part_of(parameters_.project_weight, k_, block, {0, k_}),
                parameters_.project_bias + block.begin, part_of(scratch_.branch, c_, tile, block));
  }

  // `projected` holds just those rows.
  void add_residual(Range rows, float* projected) const {
    const float* lambda = parameters_.layer_scale;
    for (std::int64_t row = 0; lambda != nullptr && row < rows.size(); ++row) {
      for (std::int64_t c = 0; c < c_; ++c) projected[row * c_ + c] *= lambda[c];
    }
    add_rows(problem_.x, problem_.shape, {first_token_ + rows.begin, first_token_ + rows.end},
             problem_.sample_scale, projected, problem_.y);
  }

  const ForwardProblem& problem_;
  const ParameterPointers<const float>& parameters_;
  const Plan& plan_;
  const ForwardScratch& scratch_;
  Range samples_;
  std::int64_t c_;
  std::int64_t k_;
  std::int64_t sample_tokens_;
  std::int64_t first_token_;
  Range rows_;
  float* normalized_;
};

}  // namespace

std::size_t forward_workspace_bytes(const ForwardProblem& problem, const DeviceProperties& /*device*/) {
  WorkspaceCarver counter;
  carve(problem, make_plan(problem.shape, omp_get_max_threads(), Direction::forward), counter);
  return counter.used_bytes();
}

void forward(const ForwardProblem& problem, const DeviceProperties& /*device*/, const Context& context) {
  const Plan plan = make_plan(problem.shape, omp_get_max_threads(), Direction::forward);
  WorkspaceCarver carver(context.workspace);
  const ForwardScratch scratch = carve(problem, plan, carver);
  const Range batch{0, problem.shape.batch};
  const ForkGuard no_fork;
  const SerialBlasScope serial_blas;
#pragma omp parallel num_threads(plan.threads)
  for (std::int64_t round = 0; round < ceil_div(batch.size(), plan.round_samples); ++round) {
    ForwardRound(problem, plan, scratch, batch.block(round, plan.round_samples)).run();
  }
}

}  // namespace nearlight::convnext::cpu
