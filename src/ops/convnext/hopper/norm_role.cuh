// e = dZ V and LayerNorm's backward step. Each block of a worker has a part of e for all of a tile's tokens,
// and gathers the four parts for a quarter of them. A thread then has four channels of four tokens.
#pragma once

#include "ops/convnext/hopper/response.cuh"
#include "ops/convnext/hopper/worker.cuh"

namespace nearlight::convnext::hopper {

template <Precision Mode>
class NormRole {
 public:
  __device__ explicit NormRole(const Worker& worker)
      : worker_(worker),
        normalized_(worker.at(worker.call.problem.normalized, {}, token(), channel(0))),
        grad_conv_(worker.call.scratch.grad_conv +
                   (worker.call.plan.has_strips()
                        ? channel(0) * std::int64_t{worker.call.problem.shape.tokens()} + token()
                        : token() * kChannels + channel(0))) {
    // Or the compiler would work them out again for every tile.
    ptx::pin(normalized_);
    ptx::pin(grad_conv_);
  }

  __device__ void run(float weight_unit) {
    const int tiles = worker_.tiles();
#pragma unroll 1
    for (int done = 0; done < tiles; ++done) {
      const Tile tile = worker_.tile(tiles - 1 - done);
      const float deviation = load_deviation(tile);
      multiply_and_send(done, weight_unit);
      alignas(16) Values normalized;
      load_normalized(normalized, tile);
      Values e;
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
      const float own_rstd = inverse_deviation(worker_.call.problem.rstd, deviation);
      if (kFast && own_token() < tile.tokens) least_rstd_ = fminf(least_rstd_, own_rstd);
#pragma unroll
      for (int u = 0; u < 4; ++u) {
        const float r = __shfl_sync(0xffffffffU, own_rstd, 4 * u + Worker::in_group());
#pragma unroll
        for (int n = 0; n < 4; ++n) e[n][u] = r * fmaf(-normalized[n][u], sums[4 + u], e[n][u] - sums[u]);
      }
      store(e, tile);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 16 && kFast; ++i)
        grad_conv_squares_[i / 4] = fmaf(e[i / 4][i % 4], e[i / 4][i % 4], grad_conv_squares_[i / 4]);
    }
    if constexpr (kFast) store_sums();
  }

 private:
  static constexpr bool kFast = Mode == Precision::fast;

  static constexpr int kSentBytes =
      sizeof(Panels::Inbox) / kSlices * (kSlices - 1) + (kFast ? sizeof(Signals::inbox_units) : 0);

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
      if (__all_sync(0xffffffffU, static_cast<int>(units[0] == units[1])) != 0) {
        multiply_rows<kPanelRows>(parts, 0, false);
        return larger;
      }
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
    if (index() == 0) ptx::arrive_expecting(counter, kSentBytes);
    if constexpr (kFast) {
      free_grad_expanded(done);
    } else {
      Worker::tell_all(signals.inbox_free);
    }
    Worker::wait(signals.inbox_free, kFast ? done - 1 : done);
    if (kFast && index() < kSlices) {
      ptx::send(ptx::in_block(index(), ptx::shared_address(&signals.inbox_units[Worker::slice()])), unit,
                ptx::in_block(index(), counter));
    }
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
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const float unit = kFast ? worker_.signals.inbox_units[slice] : 1.0F;
      const auto add = [&](float& sum, float part) {
        sum = slice == 0 ? part * unit : fmaf(part, unit, sum);
      };
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int n = i / 2 * 2;
        const int u = i % 2 * 2;
        const float4 part = worker_.panels.inbox<Mode>()[slice][n + octet][(first + i % 2) ^ octet];
        add(e[n][u], part.x);
        add(e[n][u + 1], part.y);
        add(e[n + 1][u], part.z);
        add(e[n + 1][u + 1], part.w);
      }
    }
  }

  // Of the lane's four tokens, it has one.
  __device__ static int own_token() { return token() + Worker::group() % 4; }

  [[nodiscard]] __device__ float load_deviation(const Tile& tile) const {
    const float* first = worker_.call.problem.rstd.values + worker_.first_token(tile);
    return own_token() < tile.tokens ? __ldg(first + own_token()) : 1.0F;
  }

  __device__ void load_normalized(Values& normalized, const Tile& tile) const {
    const int tokens = tile.tokens - token();
    const int plane = worker_.sample_tokens();
    if (worker_.call.problem.normalized.layout == Layout::nchw) {
      const float* own = normalized_ + (std::int64_t{tile.sample} * kChannels * plane + tile.start);
      ptx::pin(own);
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const auto* four = reinterpret_cast<const float4*>(own + offset_of(n) * std::int64_t{plane});
        reinterpret_cast<float4&>(normalized[n]) = tokens > 0 ? __ldg(four) : float4{};
      }
    } else {
      const float* own = normalized_ + worker_.first_token(tile) * kChannels;
      ptx::pin(own);
#pragma unroll
      for (int i = 0; i < 16; ++i)
        normalized[i / 4][i % 4] = i % 4 < tokens ? __ldg(own + i % 4 * kChannels + offset_of(i / 4)) : 0.0F;
    }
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
    if (tokens <= 0) return;
    if (call.plan.has_strips()) {
      float* own = grad_conv_ + worker_.first_token(tile);
      ptx::pin(own);
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const float (&row)[4] = grad_conv[n];
        float* to = own + offset_of(n) * std::int64_t{call.problem.shape.tokens()};
        *reinterpret_cast<float4*>(to) = {row[0], row[1], row[2], row[3]};
      }
    } else {
      float* own = grad_conv_ + worker_.first_token(tile) * kChannels;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        if (i % 4 < tokens) own[i % 4 * kChannels + offset_of(i / 4)] = grad_conv[i / 4][i % 4];
      }
    }
  }

  // For `dwconv_bias_lost_to_rounding`.
  __device__ void store_sums() {
    const int place = block_index() * kChannels + channel(Worker::in_group());
    worker_.call.scratch.rounded_sums[place] = scatter_sums<1>(rounded_sums_);
    worker_.call.scratch.grad_conv_squares[place] = scatter_sums<1>(grad_conv_squares_);
    // Every warp has all of the block's tokens, and r orders like its bits.
    const unsigned least = __reduce_min_sync(0xffffffffU, __float_as_uint(least_rstd_));
    if (index() == 0) worker_.call.scratch.least_rstd[block_index()] = __uint_as_float(least);
  }

  const Worker& worker_;
  const float* normalized_;  // the thread's first value in the first tile of all
  float* grad_conv_;
  float rounded_sums_[4] = {};
  float grad_conv_squares_[4] = {};
  float least_rstd_ = INFINITY;
};

}  // namespace nearlight::convnext::hopper
