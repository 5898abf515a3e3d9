// Pass 1: Pᵀ = Aᵀ G over a worker's tiles, and from it the parts of s, dγ and dW2.
#pragma once

#include "cuda/ptx/matrix.cuh"
#include "ops/convnext/hopper/hidden.cuh"

namespace nearlight::convnext::hopper {

template <Precision Mode>
class ProjectPass {
 public:
  __device__ explicit ProjectPass(HiddenThread& thread) : thread_(thread), worker_(thread.worker) {}

  /// It calls `arrive_at_grid` once its parts of s are out, and leaves the last tile's Z and dy for pass 2.
  template <class Arrive>
  __device__ void run(const Arrive& arrive_at_grid) {
    const Scratch& scratch = worker_.call.scratch;
    const int tiles = worker_.tiles();
    float s[2] = {};
    thread_.load_response(worker_.tile(0).sample);
    ptx::wait_for_cluster();
    take_project_weight();
#pragma unroll
    for (float& sum : thread_.sums) sum = 0;
#pragma unroll 1
    for (int number = 0; number < tiles;) {
      const Tile start = worker_.tile(number);
      const int run_start = number;
      const int sample_end = min(number + ceil_div(start.tokens, kTileTokens), tiles);
      const int run_end = min(number + kRunTiles<Mode>, sample_end);
      if (number > 0 && start.start == 0) thread_.load_response(start.sample);
#pragma unroll 1
      do {
        add_tile(number, start.tokens - (number - run_start) * kTileTokens, number > run_start);
      } while (++number < run_end);
      add_to_s(s);
      if (number == sample_end) publish_s(s, start.sample);
      if (number == tiles) arrive_at_grid();
      thread_.scale_sums(thread_.response.gain(0), thread_.response.gain(1));
      thread_.deposit(scratch.project_weight, run_start > 0);
    }
    store_hidden_pair(scratch.grn_weight, Worker::index(), HiddenThread::channel(), grn_weight_);
  }

 private:
  __device__ void take_project_weight() {
    Slabs& slabs = thread_.slabs;
    const int place = worker_.tiles() % 2;
    slabs.wait(place);
    float halves[2][32];
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      const Octet values = Slabs::read(step < 4 ? slabs.at(place) : slabs.project_weight(), step % 4);
#pragma unroll
      for (int i = 0; i < Octet::kSize; ++i) halves[step / 4][step % 4 * Octet::kSize + i] = values[i];
    }
    ptx::finish_reads();
    slabs.meet();
    slabs.refill(place, 1);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Fragments<Split> fragments(halves[half]);
      fragments.store<4>(1, ptx::shared_address(slabs.project_weight().boxes[half]));
#pragma unroll
      for (int i = 0; i < 16; ++i)
        thread_.project_weight[half][i / 4][i % 4] = fragments.planes[0][i / 4][i % 4];
    }
    ptx::publish_operands();
  }

  __device__ void add_tile(int number, int tokens, bool adds) {
    const int left = worker_.tiles() - 1 - number;
    const int feed = left % 2;
    float activated[32] = {};
    thread_.slabs.wait(feed);
    combine_with_gelu<true>(activated, thread_.slabs.at(feed), tokens, worker_.call.problem.gelu,
                            [](float, const gpu::Activation& activation, int) { return activation.value; });
    const Fragments<Split> fragments(activated);
    thread_.wait_for_feed(feed);
    start_product(thread_.sums, fragments, worker_.panels.feeds[feed], adds);
    thread_.slabs.meet();
    thread_.slabs.refill(feed, number + 2);
    ptx::wait_for_products<0>(thread_.sums);
    if (left > 0) Worker::tell_all(worker_.signals.feed_free[feed]);
  }

  // s[k] += Σ_c W2[c, k] P[c, k], over the thread's columns.
  __device__ void add_to_s(float (&s)[2]) const {
    float parts[4] = {};
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      std::uint32_t low[4];
      ptx::load_matrices(low, ptx::shared_address(thread_.slabs.project_weight().boxes[step / 4]) +
                                  fragment_offset<4>(step % 4));
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        std::uint32_t& high = thread_.project_weight[step / 4][step % 4][m];
        ptx::pin(high);  // or it would be unpacked ahead of the loop, into twice the registers
        const float2 a = unpack_pair<Split::Half>(high);
        const float2 b = unpack_pair<Split::Half>(low[m]);
        const float* sums = &thread_.sums[8 * step + 2 * m];
        parts[m] = fmaf(a.x + b.x, sums[0], fmaf(a.y + b.y, sums[1], parts[m]));
      }
    }
    s[0] += parts[0] + parts[2];
    s[1] += parts[1] + parts[3];
  }

  __device__ void publish_s(float (&s)[2], int sample) {
    thread_.response.publish(worker_.call.scratch, TokenSplit::meeting(Worker::index(), sample),
                             HiddenThread::channel(), s, grn_weight_);
    s[0] = s[1] = 0;
  }

  HiddenThread& thread_;
  const Worker& worker_;
  float grn_weight_[2] = {};
};

}  // namespace nearlight::convnext::hopper
