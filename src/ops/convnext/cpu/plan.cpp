#include "ops/convnext/cpu/plan.hpp"

#include <limits>

#include "ops/convnext/cpu/depthwise.hpp"

namespace nearlight::convnext::cpu {
namespace {

constexpr int kMostThreads = 64;                      // the most callers that OpenBLAS is usually built for
constexpr std::int64_t kFewestTokensPerThread = 128;  // in a round
constexpr std::int64_t kMostTokensPerThread = 2048;
// glibc maps 32 MiB or more afresh in each call, and the page faults can double a pass's time. These keep the
// workspace of eight threads under that, up to 768 channels.
constexpr std::int64_t kForwardRoundBytes = 28 << 20;
constexpr std::int64_t kBackwardRoundBytes = 20 << 20;
constexpr std::int64_t kGroupBytesPerThread = 1 << 20;
// With the threads' tiles (16 MiB) these keep all but the per-token parts of the workspace under 128 MiB.
constexpr std::int64_t kGroupBytesLimit = 48 << 20;
constexpr std::int64_t kSampleBytesLimit = 16 << 20;

// The split whose busiest thread ends first. Fetching a job's operands costs about as much as multiplying
// kFetching more rows and columns.
Split split_product(std::int64_t rows, std::int64_t columns, std::int64_t most_groups, int threads) {
  constexpr std::int64_t kFetching = 32;
  constexpr std::int64_t kNarrowest = 32;
  Split best;
  std::int64_t least_cost = std::numeric_limits<std::int64_t>::max();
  for (std::int64_t width = kTileColumns; width >= kNarrowest; width -= kNarrowest) {
    for (std::int64_t groups = 1; groups <= std::min({most_groups, rows, std::int64_t{threads}}); ++groups) {
      const Split split{.groups = groups, .columns = columns, .block_width = std::min(width, columns)};
      const std::int64_t cost = ceil_div(split.jobs(), threads) * (ceil_div(rows, groups) + kFetching) *
                                (split.block_width + kFetching);
      if (cost < least_cost) {
        least_cost = cost;
        best = split;
      }
    }
  }
  return best;
}

Split split_depthwise(std::int64_t image_rows, std::int64_t channels, int threads) {
  Split split{.columns = channels, .block_width = 16};  // a cache line of an NHWC image
  split.groups = std::min(ceil_div(std::int64_t{2} * threads, split.blocks()), ceil_div(image_rows, 4));
  return split;
}

}  // namespace

Plan make_plan(const Shape& shape, int threads, Direction direction) {
  threads = std::clamp(threads, 1, kMostThreads);
  const bool is_forward = direction == Direction::forward;
  const std::int64_t c = shape.channels;
  const std::int64_t k = shape.hidden;
  const std::int64_t token_bytes = 4 * (k + (is_forward ? 2 : 3) * c);
  const std::int64_t sample_bytes = k * (2 * 4 + 2 * 8);     // κ, q, s and its parts
  const std::int64_t group_bytes = k * (2 * 4 * c + 3 * 8);  // two weights' parts, db1's, dβ's and s's
  const std::int64_t most_group_bytes =
      is_forward ? kGroupBytesLimit : std::min(kGroupBytesLimit, threads * kGroupBytesPerThread);
  const std::int64_t round_tokens =
      std::clamp((is_forward ? kForwardRoundBytes : kBackwardRoundBytes) / token_bytes,
                 kFewestTokensPerThread * threads, kMostTokensPerThread * threads);
  const std::int64_t most_samples =
      std::clamp<std::int64_t>(round_tokens / shape.sample_tokens(), 1, kSampleBytesLimit / sample_bytes);
  const std::int64_t batch = shape.batch;
  const std::int64_t samples = ceil_div(batch, ceil_div(batch, most_samples));
  const std::int64_t rows = samples * shape.sample_tokens();
  return {.threads = threads,
          .round_samples = samples,
          .hidden = split_product(rows, k, 1 + most_group_bytes / group_bytes, threads),
          .channels = split_product(rows, c, threads, threads),
          .depthwise = split_depthwise(samples * shape.pixel_rows(), c, threads)};
}

void add_sample_parts(const Shape& shape, const Split& split, Range rows, std::int64_t sample,
                      const double* parts, double* sums) {
  const std::int64_t hidden = shape.hidden;
  const std::int64_t tokens = shape.sample_tokens();
  std::fill_n(sums, hidden, 0.0);
  for (std::int64_t group = 0; group < split.groups; ++group) {
    const Range own = rows.part(group, split.groups);
    if (std::max(own.begin, sample * tokens) >= std::min(own.end, (sample + 1) * tokens)) continue;
    for (std::int64_t k = 0; k < hidden; ++k) sums[k] += parts[(sample + group) * hidden + k];
  }
}

Scratch carve_scratch(const BackwardProblem& problem, const Plan& plan, WorkspaceCarver& carver) {
  const std::int64_t c = problem.shape.channels;
  const std::int64_t k = problem.shape.hidden;
  const std::int64_t samples = plan.round_samples;
  const std::int64_t rows = samples * problem.shape.sample_tokens();
  const std::int64_t groups = plan.hidden.groups;
  return {.branch = carver.take<float>(rows * c),
          .scaled_branch = carver.take<float>(rows * c),
          .affine = carver.take<float>(rows * c),
          .normalized = carver.take<float>(problem.normalized.layout == Layout::nhwc ? 0 : rows * c),
          .hidden = carver.take<float>(rows * k),
          .grn_mean = carver.take<float>(samples),
          .kappa = carver.take<float>(samples * k),
          .q = carver.take<float>(samples * k),
          .s_parts = carver.take<double>((samples + groups) * k),
          .s = carver.take<double>(samples * k),
          .project_parts = carver.take<float>((groups - 1) * c * k),
          .expand_parts = carver.take<float>((groups - 1) * k * c),
          .expand_bias = carver.take<double>(groups * k),
          .grn_bias = carver.take<double>(groups * k),
          .norm_sums = carver.take<double>(plan.channels.groups * 2 * c),
          .norm_bias = carver.take<float>(c),
          .grn_weight = carver.take<double>(k),
          .depthwise_sums = carver.take<double>(plan.depthwise.groups * depthwise_sums(problem.shape) * c),
          .tiles = carver.take<float>(plan.threads * kTileRows * kTileColumns)};
}

}  // namespace nearlight::convnext::cpu
