// What the roles of `mlp_gradient` share: a block's place in the work, its shared memory, and its barriers.
#pragma once

#include "cuda/ptx/approximate.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/l2.cuh"
#include "ops/convnext/hopper/panel.cuh"
#include "ops/convnext/hopper/steps.hpp"

namespace nearlight::convnext::hopper {

inline constexpr int kHiddenWarps = kHiddenThreads / kWarpSize;

// In pass 2 each feed has its image. In pass 1 they take turns with dy, so that the last tile is in its own.
inline constexpr int kGradFeed = 0;
inline constexpr int kNormalizedFeed = 1;

/// `fast` rounds dZ and x̂ once. The depthwise bias's gradient can bear no more, so V and the
/// operands of G W2 stay split.
template <Precision Mode>
using ActivationForm = std::conditional_t<Mode == Precision::fast, Form<__half, 1>, Split>;
template <Precision Mode>
using ExpandWeightForm = std::conditional_t<Mode == Precision::fast, Form<__half, 2>, Split>;

/// 64 rows of 64 hidden channels as they come from global memory: two boxes of floats, swizzled like a panel.
struct alignas(1024) Slab {
  static constexpr int kBoxColumns = kRowBytes / sizeof(float);
  std::byte boxes[2][kTileTokens * kRowBytes];
};

// An array of two slabs has one for each warpgroup of the hidden role.
struct Panels {
  Slab project_weight[2];  // the low parts of W2's slice: [k, c], a box for each half of c
  Panel expand_weight[2];  // V's slice: [k, c], in halves of c
  Slab expanded[2];
  Panel feeds[kFeeds];  // [c, token]
  union {
    Slab spare_expanded[2];  // in pass 1
    Panel grad_expanded;     // [k, token]
  };

  /// Each slice's part of dZ V, for a quarter of the tokens.
  using Inbox = float4[kSlices][4][kWarpgroup];

  // In `accurate` the inbox takes turns with dZ. In `fast` it has the planes that x̂ and dZ do not need.

  template <Precision Mode>
  [[nodiscard]] __device__ Inbox& inbox() {
    static_assert(sizeof(Inbox) == sizeof(Panel));
    return *reinterpret_cast<Inbox*>(reinterpret_cast<std::byte*>(this) + offsetof(Panels, grad_expanded) -
                                     (Mode == Precision::fast ? kPlaneBytes : 0));
  }

  template <Precision Mode>
  [[nodiscard]] __device__ std::uint32_t grad_expanded_address() const {
    return grad_expanded.address(Mode == Precision::fast ? 1 : 0);
  }
};

/// It lies apart from the panels, whose alignment would pad it.
struct Signals {
  std::uint64_t feed_full[kFeeds];
  std::uint64_t feed_free[kFeeds];  // in all of the worker's blocks
  std::uint64_t inbox_free;         // likewise
  std::uint64_t inbox_full;
  std::uint64_t slab_full[2][2];                           // [warpgroup][expanded, spare_expanded]
  alignas(16) float grad_expanded_peaks[2][kHiddenWarps];  // for two tiles in turn, each warp's largest |dZ|
  float grad_expanded_units[2];            // what a 1 stands for in each warpgroup's rows of the panel
  alignas(16) float inbox_units[kSlices];  // and in each part of the inbox
  float expand_bias[kSliceHidden];
  float row_means[kSliceHidden];  // of W1·wl
  float weight_peaks[kWarpgroup / kWarpSize];
  float token_sums[kWarpgroup / kWarpSize][kWarpSize];
};

// Those with two numbers have one for each warpgroup of the hidden role.
enum Barrier : std::uint8_t {
  kGradExpandedFull = 1,
  kGradExpandedFree = 2,
  kSlabFree = 4,
  kAmongHidden = 6,
  kAmongNorm,
};
inline constexpr int kHiddenAndNorm = kHiddenThreads + kWarpgroup;

/// Of magnitudes, which order like their bits.
__device__ inline float peak_over_lanes(float peak) {
  return __uint_as_float(__reduce_max_sync(0xffffffffU, __float_as_uint(peak)));
}

/// A power of two that brings values into float16's range.
struct HalfScale {
  static constexpr int kLeast = 15;  // with it, both factors below are normal numbers
  int exponent = kLeast;             // of the largest value, as float32 holds it

  __device__ static HalfScale of(float peak) {
    return {max(static_cast<int>(__float_as_uint(peak) >> 23U & 0xffU), kLeast)};
  }

  /// One of fewer scales, so that values of about the same size mostly get the same.
  [[nodiscard]] __device__ HalfScale coarse() const { return {exponent | 7}; }

  /// It takes the largest value to just below 2¹⁵.
  [[nodiscard]] __device__ float factor() const { return __int_as_float((268 - exponent) << 23); }
  [[nodiscard]] __device__ float inverse() const { return __int_as_float((exponent - 14) << 23); }
};

/// Tokens beyond the sample read as zero, and so add nothing anywhere.
struct Tile {
  int sample;
  int start;   // in the sample
  int tokens;  // from there to the sample's end
};

struct Worker {
  const Call& call;
  Panels& panels;
  Signals& signals;

  __device__ static int index() { return block_index() / kSlices; }
  __device__ static int slice() { return block_index() % kSlices; }
  __device__ static int group() { return fresh_lane() / 4; }
  __device__ static int in_group() { return fresh_lane() % 4; }

  /// The shuffle shows the compiler that a warp's lanes agree, as products and copies require.
  __device__ static int warp() { return __shfl_sync(0xffffffffU, fresh_warp(), 0); }

  [[nodiscard]] __device__ int first_tile() const { return index() * call.plan.worker_tiles; }
  [[nodiscard]] __device__ int tiles() const {
    return min(call.plan.worker_tiles, call.plan.tiles - first_tile());
  }
  [[nodiscard]] __device__ int sample_tokens() const { return call.problem.shape.sample_tokens(); }

  /// Counted from the worker's first. Outside its range a tile has no tokens, so loads need no branch, which
  /// would keep what they overwrite alive in registers.
  [[nodiscard]] __device__ Tile tile(int number) const {
    const int sample = call.plan.sample_of(first_tile() + number);
    const int start = (first_tile() + number - sample * call.plan.sample_tiles) * kTileTokens;
    return {sample, start, static_cast<unsigned>(number) < tiles() ? sample_tokens() - start : 0};
  }

  [[nodiscard]] __device__ std::int64_t first_token(const Tile& tile) const {
    return std::int64_t{tile.sample} * sample_tokens() + tile.start;
  }

  [[nodiscard]] __device__ const float* at(const Image& image, const Tile& tile, int token,
                                           int channel) const {
    const auto* data = static_cast<const float*>(image.data);
    if (image.layout == Layout::nhwc) return data + (first_token(tile) + token) * kChannels + channel;
    return data + (std::int64_t{tile.sample} * kChannels + channel) * sample_tokens() + tile.start + token;
  }

  /// One arrival for the warp, in each of the worker's blocks.
  __device__ static void tell_all(std::uint64_t& counter) {
    if (fresh_lane() < kSlices) ptx::arrive_in_block(fresh_lane(), ptx::shared_address(&counter));
  }

  /// One thread of the warpgroup does `work`, behind `ptx::is_elected` alone.
  template <class Work>
  __device__ static void let_leader(const Work& work) {
    if (warp() % 4 != 0) return;
    if (ptx::is_elected()) work();
    __syncwarp();
  }

  __device__ static void wait(std::uint64_t& counter, int phase) {
    ptx::wait_for_phase(ptx::shared_address(&counter), phase);
  }
};

}  // namespace nearlight::convnext::hopper
