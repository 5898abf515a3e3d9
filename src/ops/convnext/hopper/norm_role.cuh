// e = dZ V and LayerNorm's backward step. Each block of a worker has a part of e for all of a tile's tokens,
// and gathers the four parts for a quarter of them. A thread then has four channels of four tokens.
#pragma once

#include "ops/convnext/hopper/response.cuh"
#include "ops/convnext/hopper/worker.cuh"

namespace nearlight::convnext::hopper {

template <Precision Mode>
class NormRole {
 public:
  __device__ explicit NormRole(const Worker& worker) : worker_(worker) {}

  __device__ void run(float weight_unit) {
    const int tiles = worker_.tiles();
#pragma unroll 1
    for (int done = 0; done < tiles; ++done) {
      const Tile tile = worker_.tile(tiles - 1 - done);
      if (fresh_lane() == 0)
        ptx::prefetch_to_l2(worker_.call.problem.rstd.values + worker_.first_token(tile) +
                            fresh_warp() % 4 * 4 + token());
      multiply_and_send(done, weight_unit);
      alignas(16) Values normalized;
      float deviation[4];
      load(normalized, deviation, tile);
      Values e = {};
      receive(e, done);
      if (!kFast) free_grad_expanded(done);

      float sums[8] = {};
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int n = i / 4;
        const int u = i % 4;
        if constexpr (kFast) rounded_sums_[n] += e[n][u];
        sums[u] += e[n][u];
        sums[4 + u] = fmaf(e[n][u], normalized[n][u], sums[4 + u]);
      }
      average_over_channels(sums);
      if (kFast && done + 1 < tiles) Worker::tell_all(worker_.signals.inbox_free);
      const InverseDeviation& rstd = worker_.call.problem.rstd;
#pragma unroll
      for (int u = 0; u < 4; ++u) {
        const float r = inverse_deviation(rstd, deviation[u]);
        if (kFast && token() + u < tile.tokens) least_rstd_ = fminf(least_rstd_, r);
#pragma unroll
        for (int n = 0; n < 4; ++n) e[n][u] = r * fmaf(-normalized[n][u], sums[4 + u], e[n][u] - sums[u]);
      }
      store(e, tile);
      if constexpr (kFast) add_squares(e);
    }
    if constexpr (kFast) store_sums();
  }

 private:
  static constexpr bool kFast = Mode == Precision::fast;

  using Values = float[4][4];  // [channel][token]

  __device__ static int index() { return ptx::fresh_thread_index() % kWarpgroup; }
  __device__ static int offset_of(int n) { return n / 2 * 64 + n % 2 * 8; }
  __device__ static int channel(int n) { return index() / kWarpSize * 16 + Worker::group() + offset_of(n); }
  __device__ static int token() { return Worker::slice() * (kTileTokens / kSlices) + Worker::in_group() * 4; }

  __device__ void free_grad_expanded(int done) const {
    if (done + 1 == worker_.tiles()) return;
    ptx::arrive(kGradExpandedFree, 2 * kWarpgroup);
    ptx::arrive(kGradExpandedFree + 1, 2 * kWarpgroup);
  }

  template <int Rows>
  __device__ void multiply_rows(float (&parts)[2][32], int first_row, bool adds) const {
    const Panels& panels = worker_.panels;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      start_product<ExpandWeightForm<Mode>, ActivationForm<Mode>, Rows>(
          parts[half], panels.expand_weight[half].address() + first_row * kRowBytes,
          panels.grad_expanded_address<Mode>() + first_row * kRowBytes, adds);
    }
    ptx::wait_for_products<0>(parts[0], parts[1]);
  }

  // It returns what a 1 of dZ stands for in the parts. In `fast` each warpgroup's rows have their own unit,
  // and those with the smaller one go first.
  __device__ float multiply(float (&parts)[2][32]) const {
    if constexpr (kFast) {
      constexpr int kRows = kPanelRows / 2;
      const float (&units)[2] = worker_.signals.grad_expanded_units;
      const float larger = fmaxf(units[0], units[1]);
      const float ratio = quick_quotient(fminf(units[0], units[1]), larger);
      const int first_row = __shfl_sync(0xffffffffU, units[0] > units[1] ? kRows : 0, 0);
      multiply_rows<kRows>(parts, first_row, false);
#pragma unroll
      for (int i = 0; i < 64; ++i) parts[i / 32][i % 32] *= ratio;
      ptx::pin(parts[0]);
      ptx::pin(parts[1]);
      multiply_rows<kRows>(parts, kRows - first_row, true);
      return larger;
    } else {
      multiply_rows<kPanelRows>(parts, 0, false);
      return 1;
    }
  }

  __device__ void multiply_and_send(int done, float weight_unit) const {
    Signals& signals = worker_.signals;
    Panels& panels = worker_.panels;
    float parts[2][32];
    ptx::meet(kGradExpandedFull, kHiddenAndNorm);
    const float unit = multiply(parts) * (kFast ? weight_unit : 1.0F);
    const std::uint32_t counter = ptx::shared_address(&signals.inbox_full);
    if (index() == 0) ptx::arrive_expecting(counter, sizeof(Panels::Inbox) / kSlices * (kSlices - 1));
    if constexpr (kFast) {
      free_grad_expanded(done);
    } else {
      Worker::tell_all(signals.inbox_free);
    }
#pragma unroll
    for (int i = 0; i < 64; ++i) parts[i / 32][i % 32] *= unit;
    Worker::wait(signals.inbox_free, kFast ? done - 1 : done);
    float4(&slots)[4][kWarpgroup] = panels.inbox<Mode>()[Worker::slice()];
    const int own[2] = {index(), index() ^ 1};
#pragma unroll
    for (int rank = 0; rank < kSlices; ++rank) {
      const auto vector = [&](int i) {
        const float* part = &parts[i / 2][8 * rank + i % 2 * 4];
        return float4{part[0], part[1], part[2], part[3]};
      };
      if (rank == Worker::slice()) {
#pragma unroll
        for (int i = 0; i < 4; ++i) slots[i][own[i % 2]] = vector(i);
      } else {
        const std::uint32_t first = ptx::in_block(rank, ptx::shared_address(slots));
#pragma unroll
        for (int i = 0; i < 4; ++i)
          ptx::send(first + (i * kWarpgroup + own[i % 2]) * sizeof(float4), vector(i),
                    ptx::in_block(rank, counter));
      }
    }
    __syncwarp();
  }

  // A vector is two channels of two tokens. Two of them from neighbouring lanes make four tokens in a row.
  __device__ void receive(Values& e, int done) const {
    Worker::wait(worker_.signals.inbox_full, done);
    const int octet = Worker::in_group() / 2;
    const int first = index() - Worker::in_group() + index() % 2 * 2;
#pragma unroll 1
    for (const auto& parts : worker_.panels.inbox<Mode>()) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int n = i / 2 * 2;
        const int u = i % 2 * 2;
        const float4 part = parts[n + octet][(first + i % 2) ^ octet];
        e[n][u] += part.x;
        e[n][u + 1] += part.y;
        e[n + 1][u] += part.z;
        e[n + 1][u + 1] += part.w;
      }
    }
  }

  __device__ void load(Values& normalized, float (&deviation)[4], const Tile& tile) const {
    const BackwardProblem& problem = worker_.call.problem;
    const int tokens = tile.tokens - token();
    const float* own = worker_.at(problem.normalized, tile, token(), channel(0));
    const float* own_deviation = problem.rstd.values + worker_.first_token(tile) + token();
    if (problem.normalized.layout == Layout::nchw) {
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const float* first = own + offset_of(n) * std::int64_t{worker_.sample_tokens()};
        reinterpret_cast<float4&>(normalized[n]) =
            tokens > 0 ? __ldg(reinterpret_cast<const float4*>(first)) : float4{};
      }
    } else {
#pragma unroll
      for (int i = 0; i < 16; ++i)
        normalized[i / 4][i % 4] = i % 4 < tokens ? __ldg(own + i % 4 * kChannels + offset_of(i / 4)) : 0.0F;
    }
#pragma unroll
    for (int u = 0; u < 4; ++u) deviation[u] = u < tokens ? __ldg(own_deviation + u) : 1.0F;
  }

  __device__ void average_over_channels(float (&sums)[8]) const {
    auto& token_sums = worker_.signals.token_sums;
    token_sums[index() / kWarpSize][fresh_lane()] = scatter_sums<4>(sums);
    ptx::meet(kAmongNorm, kWarpgroup);
    float total = 0;
#pragma unroll
    for (const auto& warp_sums : token_sums) total += warp_sums[fresh_lane()];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      sums[i] = __shfl_sync(0xffffffffU, total / kChannels, 4 * i + Worker::in_group());
  }

  __device__ void store(const Values& grad_conv, const Tile& tile) const {
    const Call& call = worker_.call;
    const int tokens = tile.tokens - token();
    const std::int64_t first = worker_.first_token(tile) + token();
    if (call.plan.strips) {
      const std::int64_t stride = call.problem.shape.tokens();
      float* own = call.scratch.grad_conv + channel(0) * stride + first;
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const float (&row)[4] = grad_conv[n];
        float* to = own + offset_of(n) * stride;
        if (tokens > 0) *reinterpret_cast<float4*>(to) = {row[0], row[1], row[2], row[3]};
      }
    } else {
      float* own = call.scratch.grad_conv + first * kChannels + channel(0);
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        if (i % 4 < tokens) own[i % 4 * kChannels + offset_of(i / 4)] = grad_conv[i / 4][i % 4];
      }
    }
  }

  // Summed over the lanes at once, since four more registers would spill.
  __device__ void add_squares(const Values& grad_conv) {
    float squares[4] = {};
#pragma unroll
    for (int i = 0; i < 16; ++i) squares[i / 4] += grad_conv[i / 4][i % 4] * grad_conv[i / 4][i % 4];
    grad_conv_squares_ += scatter_sums<1>(squares);
  }

  // For `dwconv_bias_lost_to_rounding`.
  __device__ void store_sums() {
    const int place = block_index() * kChannels + channel(Worker::in_group());
    worker_.call.scratch.rounded_sums[place] = scatter_sums<1>(rounded_sums_);
    worker_.call.scratch.grad_conv_squares[place] = grad_conv_squares_;
    // Every warp has all of the block's tokens, and r orders like its bits.
    const unsigned least = __reduce_min_sync(0xffffffffU, __float_as_uint(least_rstd_));
    if (index() == 0) worker_.call.scratch.least_rstd[block_index()] = __uint_as_float(least);
  }

  const Worker& worker_;
  float rounded_sums_[4] = {};
  float grad_conv_squares_ = 0;
  float least_rstd_ = INFINITY;
};

}  // namespace nearlight::convnext::hopper
