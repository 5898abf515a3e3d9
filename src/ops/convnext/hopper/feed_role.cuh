// Two warps feed each panel of an image. A block rounds a quarter of the tile's channels, parks them in L2,
// and has them copied to all four blocks once the panel is free there. So the work is done once and ahead of
// time.
#pragma once

#include "ops/convnext/hopper/feed_patch.cuh"

namespace nearlight::convnext::hopper {

template <Precision Mode>
class FeedRole {
 public:
  __device__ explicit FeedRole(const Worker& worker)
      : worker_(worker), warp_(Worker::warp()), feed_(warp_ / 2) {}

  /// It calls `meet_grid` once pass 2 has its first tiles.
  template <class Meet>
  __device__ void run(const Meet& meet_grid) {
    const BackwardProblem& problem = worker_.call.problem;
    const int tiles = worker_.tiles();
    feed_pass_1();
    const bool of_grad = feed_ == kGradFeed;
    const bool splits = of_grad || ActivationForm<Mode>::kPlanes == 2;
    const float factor = splits ? 1 : choose_normalized_factor();
#pragma unroll 1
    for (int number = tiles - 1; number >= 0; --number) {
      // The last tile of dy is still there.
      if (!of_grad || number < tiles - 1) {
        const Tile tile = worker_.tile(number);
        with_patch(of_grad ? problem.grad_y : problem.normalized, tile, [&](const auto& patch) {
          if (splits) {
            patch.template store<Split>(staged());
          } else {
            patch.template store<ActivationForm<Mode>>(staged(), factor);
          }
        });
        broadcast(splits ? 2 : 1);
        if (of_grad) prefetch_expanded(worker_.tile(number - 1));
      }
      if (number == tiles - 1) meet_grid();
      __syncwarp();
    }
  }

 private:
  [[nodiscard]] __device__ int first_row() const { return (Worker::slice() * 2 + warp_ % 2) * kFeedWarpRows; }

  template <class Visitor>
  __device__ void with_patch(const Image& image, const Tile& tile, const Visitor& visit) const {
    with_feed_patch(worker_, image, tile, first_row(), visit);
  }

  // The warp's rows of the next job's place in the workspace.
  [[nodiscard]] __device__ std::byte* staged() const {
    const int slot = (Worker::index() * kFeeds + feed_) * kFeedSlots + jobs_ % kFeedSlots;
    return reinterpret_cast<std::byte*>(worker_.call.scratch.staged) +
           (slot * unsigned{sizeof(Panel)} + first_row() * kRowBytes);
  }

  __device__ void feed_pass_1() {
    const BackwardProblem& problem = worker_.call.problem;
    float bias[4] = {};  // db2
#pragma unroll 1
    for (int number = (worker_.tiles() + 1 + feed_) % 2; number < worker_.tiles(); number += 2) {
      const Tile tile = worker_.tile(number);
      const float scale = problem.sample_scale(tile.sample);
      with_patch(problem.grad_y, tile, [&](const auto& patch) {
        patch.add_rows_to(bias, scale);
        patch.template store<Split>(staged());
      });
      broadcast(2);
    }
    const float total = sum_over_lanes<4, 8>(scatter_sums<1>(bias));
    float* part = worker_.call.scratch.project_bias + (Worker::index() * kFeeds + feed_) * kChannels;
    if (fresh_lane() % 8 < 4) part[first_row() + feed_row(problem.grad_y.layout, fresh_lane() % 4)] = total;
    __syncwarp();
  }

  // Where the convolution's variance is far below ε, x̂ is too small for float16. One ordinary tile shows that
  // it is not, so only a faint image is read twice.
  [[nodiscard]] __device__ float choose_normalized_factor() const {
    constexpr float kOrdinary = 0x1p-8F;
    constexpr float kLargest = 256;  // with room to spare: no |x̂| exceeds √C
    float peak = 0;
#pragma unroll 1
    for (int number = worker_.tiles() - 1; number >= 0 && peak < kOrdinary; --number) {
      with_patch(worker_.call.problem.normalized, worker_.tile(number),
                 [&](const auto& patch) { peak = fmaxf(peak, patch.largest_magnitude()); });
      peak = peak_over_lanes(peak);
    }
    const HalfScale scale = HalfScale::of(peak < kOrdinary ? peak : kLargest);
    if (fresh_lane() == 0)
      worker_.call.scratch.normalized_units[block_index() * 2 + warp_ % 2] = scale.inverse();
    __syncwarp();
    return scale.factor();
  }

  // Ends a job.
  __device__ void broadcast(int planes) {
    ptx::publish_to_copies();
    __syncwarp();
    if (jobs_ == 0) ptx::wait_for_cluster();
    Worker::wait(worker_.signals.feed_free[feed_], jobs_ - 1);
    const std::uint32_t counter = ptx::shared_address(&worker_.signals.feed_full[feed_]);
    const std::uint32_t to = worker_.panels.feeds[feed_].address() + first_row() * kRowBytes;
    const std::byte* from = staged();
    if (ptx::is_elected()) {
      if (warp_ % 2 == 0) ptx::arrive_expecting(counter, planes * kPlaneBytes);
      ptx::broadcast<kSlices>(to, from, kFeedWarpRows * kRowBytes, counter);
      if (planes == 2)
        ptx::broadcast<kSlices>(to + kPlaneBytes, from + kPlaneBytes, kFeedWarpRows * kRowBytes, counter);
    }
    __syncwarp();
    ++jobs_;
  }

  __device__ void prefetch_expanded(const Tile& tile) const {
    constexpr int kWarpTokens = kTileTokens / kWorkerImageWarps;
    const int token = first_row() / kFeedWarpRows * kWarpTokens;
    const int tokens = min(tile.tokens - token, kWarpTokens);
    const auto* z = static_cast<const float*>(worker_.call.problem.expanded);
    if (tokens <= 0) return;
    if (ptx::is_elected())
      ptx::prefetch_floats(z + (worker_.first_token(tile) + token) * kHidden, tokens * kHidden);
    __syncwarp();
  }

  const Worker& worker_;
  int warp_;
  int feed_;
  int jobs_ = 0;
};

}  // namespace nearlight::convnext::hopper
