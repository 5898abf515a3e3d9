// How the Hopper variant shares out the backward pass, and its workspace. All of it is host arithmetic.
//
// A worker is a cluster of four blocks, each with a slice of the hidden channels. It takes a range of tiles,
// and no tile spans two samples.
#pragma once

#include <cstdint>
#include <optional>

#include "core/small_divisor.hpp"
#include "ops/convnext/plan.hpp"

namespace nearlight::convnext::hopper {

inline constexpr int kChannels = 128;
inline constexpr int kHidden = 512;
inline constexpr int kSlices = 4;
inline constexpr int kSliceHidden = kHidden / kSlices;
inline constexpr int kTileTokens = 64;
inline constexpr int kHiddenThreads = 256;  // those of a block that hold sums over tokens
inline constexpr int kWorkerWarps = kSlices * kHiddenThreads / 32;
inline constexpr int kWorkerBiasParts = kSlices * kHiddenThreads / kChannels;
inline constexpr int kFeeds = 2;                       // places in shared memory for a tile of an image
inline constexpr int kFeedSlots = 2;                   // places in the workspace for each
inline constexpr int kWorkerImageWarps = kSlices * 2;  // each feeds 16 channels of an image

inline constexpr int kDepthwiseSums = kFilterTaps + 1;  // the taps, then the bias
inline constexpr int kStripPixels = 14;                 // of one row, for one thread of the depthwise step
inline constexpr int kWidestStripImage = 112;

// The short kernel. Its workers are eight blocks, and each takes a range of one sample's tokens.
inline constexpr int kShortBlocks = kChannels;
inline constexpr int kShortSlices = 8;
inline constexpr int kShortWorkers = kShortBlocks / kShortSlices;
inline constexpr int kShortTiles = 4;     // the most that a range has
inline constexpr int kShortUnit = 8;      // tokens that a block takes through LayerNorm's step together
inline constexpr int kQuad = 4;           // its pixels of one row, for one thread of the depthwise step
inline constexpr int kShortQuads = 1536;  // the most that a channel has
inline constexpr int kGateSpacing = 32;   // a counter has a line of the cache to itself

struct Plan {
  int range_tokens = 0;  // 0 unless the short kernel runs
  int sample_tiles = 0;
  int tiles = 0;
  int worker_tiles = 0;
  int workers = 0;

  // Without strips and quads, the portable depthwise kernel runs.
  int pitch = 0;         // a row's pixels in whole strips
  int strip_pixels = 0;  // of one channel in all samples
  int row_quads = 0;
  int quads = 0;  // of one channel in all samples
  int depthwise_workers = 0;

  SmallDivisor per_sample{};
  SmallDivisor per_worker{};
  SmallDivisor per_plane{};
  SmallDivisor per_row{};
  SmallDivisor per_pitch{};
  SmallDivisor per_row_quads{};
  SmallDivisor per_height{};

  [[nodiscard]] bool is_short() const { return range_tokens != 0; }
  [[nodiscard]] NEARLIGHT_HOST_DEVICE bool has_strips() const { return pitch != 0; }
  [[nodiscard]] NEARLIGHT_HOST_DEVICE bool has_quads() const { return row_quads != 0; }
  [[nodiscard]] bool has_own_depthwise() const { return has_strips() || has_quads(); }

  [[nodiscard]] NEARLIGHT_HOST_DEVICE int sample_of(int tile) const {
    return static_cast<int>(per_sample.quotient(static_cast<unsigned>(tile)));
  }
  [[nodiscard]] NEARLIGHT_HOST_DEVICE int worker_of(int tile) const {
    return static_cast<int>(per_worker.quotient(static_cast<unsigned>(tile)));
  }
  [[nodiscard]] NEARLIGHT_HOST_DEVICE int first_worker_of(int sample) const {
    return worker_of(sample * sample_tiles);
  }
  [[nodiscard]] NEARLIGHT_HOST_DEVICE int last_worker_of(int sample) const {
    return worker_of((sample + 1) * sample_tiles - 1);
  }
};

/// What `serves` can tell without pointers.
bool has_served_shape(const BackwardProblem& problem);

/// Whether the kernels can compute this problem.
bool serves(const BackwardProblem& problem);

/// `resident_workers` is how many clusters the GPU holds at once.
Plan plan_backward(const BackwardProblem& problem, const DeviceProperties& device, int resident_workers);

/// The plan for the short kernel, if all tokens fit on chip at once and the images are NCHW.
std::optional<Plan> plan_short_backward(const BackwardProblem& problem, const DeviceProperties& device,
                                        int workers = kShortWorkers);

/// Unless said, each is a part for every worker.
struct Scratch {
  float* grad_conv = nullptr;  // du: [C, tokens] for strips, [C, quads, 4] for quads, else [tokens, C]
  float* staged = nullptr;     // tiles on their way to shared memory: [kFeeds, kFeedSlots] for each worker
  float* grad_normalized = nullptr;  // the short kernel's slices' parts of e
  unsigned* gates = nullptr;         // its counters: one for the grid, then one for each worker
  float* s = nullptr;                // [K] for each TokenSplit::meeting of a worker and a sample
  float* t = nullptr;                // Σ t over a warp's hidden channels: [kWorkerWarps] for each meeting

  float* project_weight = nullptr;  // Σ P·κ: [C / 2, K / 2] vectors, two channels of two hidden ones
  float* expand_weight = nullptr;   // Q, likewise
  float* project_bias = nullptr;    // for every feed
  float* expand_bias = nullptr;
  float* grn_weight = nullptr;
  float* normalized_units = nullptr;   // in `fast`, what a 1 stands for in x̂: [kWorkerImageWarps]
  float* rounded_sums = nullptr;       // in `fast`, Σ e, for every block
  float* unrounded_sums = nullptr;     // in `fast`, db1 V: [kWorkerBiasParts, C]
  float* grad_conv_squares = nullptr;  // in `fast`, Σ du², for every block
  float* least_rstd = nullptr;         // in `fast`, for every block
  Parts dwconv_weight{};               // of the portable depthwise kernel
  Parts dwconv_bias{};
};

Scratch carve_scratch(WorkspaceCarver& carver, const BackwardProblem& problem, const Plan& plan);

/// Enough for any number of workers that the GPU can hold.
std::size_t most_workspace_bytes(const BackwardProblem& problem, const DeviceProperties& device);

}  // namespace nearlight::convnext::hopper
