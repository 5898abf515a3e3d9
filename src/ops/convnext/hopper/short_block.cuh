// A block of `short_backward`: its place in the work, its shared memory, and how operands get there.
#pragma once

#include "cuda/ptx/cluster.cuh"
#include "ops/convnext/hopper/quads.cuh"
#include "ops/convnext/hopper/raw_rows.cuh"
#include "ops/convnext/hopper/steps.hpp"
#include "ops/convnext/hopper/sums.cuh"

namespace nearlight::convnext::hopper {

inline constexpr int kShortThreads = kShortTiles * kWarpgroup;
inline constexpr int kShortHidden = kHidden / kShortSlices;

/// Hidden channels are in the order of the products' rows: of 16, place 8h + g has channel 2g + h.
struct ShortMemory {
  Panel images[kShortTiles];      // dy, then x̂: [c, token]
  Panel hidden[kShortTiles / 2];  // two tiles each of Z as floats, then of A and dZ: [k, token]
  union {
    Panel weight;  // W2: [c, k]. Then V: [k, c], the second half of c below the first.
    struct {
      float4 grad_conv[kShortQuads];
      QuadMemory quads;
    } depthwise;
  };
  WeightSum::WarpSums warp_sums;
  float2 hidden_sums[kShortTiles][kShortHidden / 2];  // s, then db1
  float4 token_sums[kShortTiles][kWarpgroup / kWarpSize][4];
  float image_sums[kShortTiles][kChannels / kShortSlices];  // db2
};

enum ShortBarrier : std::uint8_t {
  kInImageTeam = 1,
  kInWeightTeam,
  kPartsSent,
  kOperandsReady,
  kInWarpgroup,  // one for each
};

/// Each warpgroup has one tile of the worker's range.
class ShortBlock {
 public:
  __device__ ShortBlock(const Call& its_call, ShortMemory& its_memory)
      : call(its_call),
        memory(its_memory),
        warpgroup(__shfl_sync(0xffffffffU, thread_index() / kWarpgroup, 0)),
        sample(call.plan.sample_of(worker() * call.plan.worker_tiles)),
        start((worker() - call.plan.first_worker_of(sample)) * call.plan.range_tokens),
        tokens(worker() < call.plan.workers ? min(call.plan.range_tokens, plane() - start) : 0) {}

  __device__ static int worker() { return block_index() / kShortSlices; }
  __device__ static int slice() { return block_index() % kShortSlices; }
  __device__ static int index() { return thread_index() % kWarpgroup; }
  __device__ static int channel() { return slice() * kShortHidden + index() / 4 * 2; }

  [[nodiscard]] __device__ int plane() const { return call.problem.shape.sample_tokens(); }
  [[nodiscard]] __device__ int first_token() const { return sample * plane() + start; }
  [[nodiscard]] __device__ int tiles() const { return ceil_div(tokens, kTileTokens); }

  /// Warpgroups 2 and 3 make the weights' gradients, and the others dx.
  [[nodiscard]] __device__ bool in_weight_team() const { return warpgroup >= 2; }

  /// From the start of the warpgroup's tile to the range's end.
  [[nodiscard]] __device__ int own_tokens() const { return tokens - warpgroup * kTileTokens; }

  [[nodiscard]] __device__ const float* at(const Image& image, int image_channel, int token) const {
    return static_cast<const float*>(image.data) + (sample * kChannels + image_channel) * plane() + start +
           token;
  }

  [[nodiscard]] __device__ std::byte* hidden_tile(int tile) const {
    return memory.hidden[tile / 2].planes[0] + tile % 2 * kShortHidden * kRowBytes;
  }

  __device__ void meet_warpgroup() const { ptx::meet(kInWarpgroup + warpgroup, kWarpgroup); }

  __device__ void start_project_weight() const {
    const RawRows rows(memory.weight, row());
    const float* from =
        call.problem.parameters.project_weight + row() * kHidden + slice() * kShortHidden + RawRows::column();
#pragma unroll
    for (int down = 0; down < kPanelRows; down += kRowStep) rows.start(down, from + down * kHidden);
    ptx::commit_copies();
  }

  __device__ void split_project_weight() const {
    const RawRows rows(memory.weight, row());
    float4 values[kThreadRows];
    read(values, rows);
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) rows.write_reordered(i * kRowStep, values[i]);
  }

  /// Commits a group of copies for each tile that a range may have.
  __device__ void start_grad_y() const {
    const float* from = at(call.problem.grad_y, row(), RawRows::column());
#pragma unroll 1
    for (int tile = 0; tile < kShortTiles; ++tile) {
      if (tile < tiles()) {
        const RawRows rows(memory.images[tile], row());
#pragma unroll
        for (int down = 0; down < kPanelRows; down += kRowStep)
          rows.start(down, from + down * plane() + tile * kTileTokens, has_column(tile));
      }
      ptx::commit_copies();
    }
  }

  /// Its copies must have landed. Each block also sums an eighth of the channels.
  __device__ void split_grad_y(int tile) const {
    const RawRows rows(memory.images[tile], row());
    if (thread_index() / (kShortThreads / 2) == slice() % 2) {
      const float4 own = rows.read(slice() / 2 * kRowStep);
      const float sum = sum_over_lanes<1, 16>((own.x + own.y) + (own.z + own.w));
      if (RawRows::column() == 0) memory.image_sums[tile][row() % 16] = sum;
    }
    float4 values[kThreadRows];
    read(values, rows);
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) rows.write(i * kRowStep, values[i]);
  }

  /// The warpgroup's own tile.
  __device__ void start_expanded() const {
    const int token = index() / 16;
    const RawRows rows(memory.hidden[warpgroup / 2], warpgroup % 2 * kTileTokens + token);
    const float* from = static_cast<const float*>(call.problem.expanded) +
                        (first_token() + warpgroup * kTileTokens + token) * kHidden + slice() * kShortHidden +
                        RawRows::column();
    if (own_tokens() > 0) {
#pragma unroll
      for (int down = 0; down < kTileTokens; down += 8)
        rows.start(down, from + down * kHidden, token + down < own_tokens());
    }
    ptx::commit_copies();
  }

  // One warpgroup brings V.

  __device__ void start_expand_weight() const {
    const RawRows rows(memory.weight, index() / 16);
    const float* from = call.problem.parameters.expand_weight +
                        (slice() * kShortHidden + hidden_of_row(index() / 16)) * kChannels +
                        RawRows::column();
#pragma unroll
    for (int down = 0; down < kPanelRows; down += 8)
      rows.start(down,
                 from + hidden_of_row(down % kShortHidden) * kChannels + down / kShortHidden * kPanelColumns);
    ptx::commit_copies();
  }

  __device__ void split_expand_weight() const {
    const RawRows rows(memory.weight, index() / 16);
    const Octet norm_weight = load_norm_weight(call.problem.parameters.norm_weight);
    ptx::wait_for_copies<0>();
#pragma unroll 1
    for (int first = 0; first < kShortHidden; first += 32) {
      float4 halves[4][2];
#pragma unroll
      for (int i = 0; i < 8; ++i) halves[i / 2][i % 2] = rows.read(first + i / 2 * 8 + i % 2 * kShortHidden);
#pragma unroll
      for (auto& half : halves) centre_row(half[0], half[1], norm_weight);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 8; ++i) rows.write(first + i / 2 * 8 + i % 2 * kShortHidden, halves[i / 2][i % 2]);
    }
    ptx::publish_operands();
  }

  // A warpgroup that sums over tokens reads only its half of an image's channels, and brings that of x̂
  // itself.

  [[nodiscard]] __device__ int first_own_channel() const { return warpgroup % 2 * kPanelColumns; }

  __device__ void start_normalized() const {
    const int first = first_own_channel() + index() / 16;
    const float* from = at(call.problem.normalized, first, RawRows::column());
#pragma unroll 1
    for (int tile = 0; tile < tiles(); ++tile) {
      const RawRows rows(memory.images[tile], first);
#pragma unroll
      for (int down = 0; down < kPanelColumns; down += 8)
        rows.start(down, from + down * plane() + tile * kTileTokens, has_column(tile));
    }
    ptx::commit_copies();
  }

  __device__ void split_normalized() const {
#pragma unroll 1
    for (int tile = 0; tile < tiles(); ++tile) {
      const RawRows rows(memory.images[tile], first_own_channel() + index() / 16);
      float4 values[kPanelColumns / 8];
#pragma unroll
      for (int i = 0; i < kPanelColumns / 8; ++i) values[i] = rows.read(8 * i);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kPanelColumns / 8; ++i) rows.write(8 * i, values[i]);
    }
  }

  const Call& call;
  ShortMemory& memory;
  const int warpgroup;
  const int sample;
  const int start;   // in the sample
  const int tokens;  // none in a block beyond the workers

 private:
  static constexpr int kRowStep = kShortThreads / 16;
  static constexpr int kThreadRows = kPanelRows / kRowStep;

  [[nodiscard]] __device__ bool has_column(int tile) const {
    return tile * kTileTokens + RawRows::column() < tokens;
  }

  __device__ static int row() { return thread_index() / 16; }

  __device__ static void read(float4 (&values)[kThreadRows], const RawRows& rows) {
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) values[i] = rows.read(i * kRowStep);
    __syncwarp();
  }
};

}  // namespace nearlight::convnext::hopper
