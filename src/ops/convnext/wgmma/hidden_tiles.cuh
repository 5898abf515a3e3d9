// A product over the channels whose tiles are 128 hidden channels (rows) by a piece of 200 tokens of one
// sample. So a sum over tokens stays within four lanes, and κ and q are constants of a thread.
//
// Two warpgroups take tiles in turn, so that one's epilogue runs under the other's products.
#pragma once

#include "ops/convnext/wgmma/common.cuh"

namespace nearlight::convnext::wgmma {

inline constexpr int kPieceOctets = kPieceTokens / 8;

/// 64 hidden channels of a tile, a token a row.
using HalfTile = Panel<kPieceTokens>;
using HalfSums = float[kPieceTokens / 2];

struct HiddenTile {
  int first_hidden;
  int part;  // counts the pieces of all samples
  int sample;
  int first_token;  // within the sample

  [[nodiscard]] __device__ int3 corner(int half) const {
    return {first_hidden + half * kProductRows, first_token, sample};
  }

  [[nodiscard]] __device__ bool has_both_halves(const Shape& shape) const {
    return corner(1).x < shape.hidden;
  }

  /// The hidden channel of the thread's first or second row.
  [[nodiscard]] __device__ int hidden(int half, int row) const {
    return corner(half).x + product_row() + 8 * row;
  }

  /// Adds up a value of each row over its lanes, into the tile's row of `parts`.
  __device__ void store_sums(const Shape& shape, int half, const float (&sums)[2], float* parts) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float sum = sum_over_lanes<1, 4>(sums[row]);
      if (lane_index() % 4 == 0 && hidden(half, row) < shape.hidden)
        parts[static_cast<std::int64_t>(part) * shape.hidden + hidden(half, row)] = sum;
    }
  }
};

/// Where a lane points for the warp's 16 hidden channels of eight tokens.
__device__ inline std::uint32_t octet_address(const HalfTile& tile, int octet) {
  return tile.address(8 * octet) + tile.offset(lane_index() % 8, 2 * warp_in_group() + lane_index() / 8 % 2);
}

/// The warpgroup calls it once it has written `staged`.
__device__ inline void store_half(const HalfTile& staged, const CUtensorMap& map, int3 corner, int group) {
  ptx::publish_operands();
  meet_group(group);
  if (leads_group()) ptx::store_box(&map, corner, staged.address());
  __syncwarp();
}

/// An epilogue has
///   `Rows rows(tile, half)`, the thread's constants, which load while the product runs;
///   `prefetch(tile, half)`, which is called while the product runs; and
///   `finish(tile, half, rows, sums)`.
template <int StageCount>
class HiddenProduct {
  // A piece is loaded as two boxes that overlap, since each must start at a multiple of eight rows.
  static constexpr int kBoxTokens = 104;

 public:
  using Block = Roles<2>;

  struct Maps {
    CUtensorMap weights;
    CUtensorMap tokens;
  };

  struct Stage {
    Panel<kHiddenTile> weights;
    Panel<kPieceTokens> tokens;
  };

  struct Storage {
    Stages<Stage, StageCount> ring;
    std::uint64_t turns[2];
  };

  template <class Problem>
  static Maps maps(const Problem& problem, const OperandMatrix& weights, const void* tokens) {
    return {map_of(weights, kHiddenTile), map_by_sample(problem, tokens, problem.shape.channels, kBoxTokens)};
  }

  template <class Shared>
  static Launch launch(const char* name, const Shape& shape, int multiprocessors, StreamView stream) {
    const int cluster = hidden_cluster(shape);
    const std::int64_t most = std::max(multiprocessors / cluster, 1) * cluster;
    return Block::launch<Shared>(name, stream, static_cast<int>(std::min(count_tiles(shape), most)), cluster);
  }

  /// make_epilogue(warpgroup) makes its epilogue.
  template <class T, class MakeEpilogue>
  __device__ static void run(const Shape& shape, const Maps& maps, Storage& shared,
                             const MakeEpilogue& make_epilogue) {
    if (thread_index() == 0) {
      shared.ring.start(kWarpgroupWarps);
      for (std::uint64_t& turn : shared.turns)
        ptx::start_counter(ptx::shared_address(&turn), kWarpgroupWarps);
    }
    Block::begin();
    Block::run([&] { feed(shape, maps, shared); },
               [&](int group) { take_tiles<T>(shape, shared, group, make_epilogue(group)); });
  }

 private:
  using StageRing = Ring<decltype(Storage::ring)>;

  __host__ __device__ static std::int64_t count_tiles(const Shape& shape) {
    return static_cast<std::int64_t>(shape.batch) * pieces_of(shape).per_sample * hidden_tiles(shape);
  }

  __device__ static HiddenTile tile_at(const Shape& shape, int index) {
    const int part = index / hidden_tiles(shape);
    const int pieces = pieces_of(shape).per_sample;
    return {index % hidden_tiles(shape) * kHiddenTile, part, part / pieces, part % pieces * kPieceTokens};
  }

  __device__ static void feed(const Shape& shape, const Maps& maps, Storage& shared) {
    StageRing ring(shared.ring);
    for (int index = block_index(); index < count_tiles(shape); index += static_cast<int>(gridDim.x)) {
      const HiddenTile tile = tile_at(shape, index);
#pragma unroll 1
      for (int c = 0; c < shape.channels; c += kPanelColumns, ring.advance()) {
        const Stage& stage = ring.claim((kHiddenTile + 2 * kBoxTokens) * kRowBytes);
        ring.load(stage.weights.address(), maps.weights, {c, tile.first_hidden, 0});
        ring.load_halves(stage.tokens.address(), maps.tokens, {c, tile.first_token, tile.sample},
                         kPieceTokens - kBoxTokens, ptx::cluster_size() > 1);
      }
    }
  }

  template <class T, class Epilogue>
  __device__ static void take_tiles(const Shape& shape, Storage& shared, int group, Epilogue epilogue) {
    const int depth = ceil_div(shape.channels, kPanelColumns);
    const int blocks = static_cast<int>(gridDim.x);
    StageRing ring(shared.ring);
    ring.advance(group * depth);
#pragma unroll 1
    for (int index = block_index() + group * blocks, round = 0; index < count_tiles(shape);
         index += 2 * blocks, ++round, ring.advance(depth)) {
      const HiddenTile tile = tile_at(shape, index);
      typename Epilogue::Rows rows[2] = {epilogue.rows(tile, 0), epilogue.rows(tile, 1)};
      HalfSums sums[2];
      StageRing previous = ring;
      ptx::wait_for_phase(ptx::shared_address(&shared.turns[group]), round - 1 + group);
#pragma unroll 1
      for (int panel = 0; panel < depth; ++panel) {
        start_panel<T>(sums, ring.wait(), panel > 0);
        if (panel == 0) epilogue.prefetch(tile, 0);
        if (panel == depth - 1 && tile.has_both_halves(shape)) epilogue.prefetch(tile, 1);
        __syncwarp();
        ptx::wait_for_products<1>();
        if (panel > 0) previous.release();
        previous = ring;
        ring.advance();
      }
      if (lane_index() == 0)
        ptx::arrive_in_block(ptx::rank_in_cluster(), ptx::shared_address(&shared.turns[1 - group]));
      __syncwarp();
      ptx::wait_for_products<0>(sums[0], sums[1]);
      previous.release();

      // Rolled, since one half's code already fills the instruction cache.
#pragma unroll 1
      for (int half = 0; half < (tile.has_both_halves(shape) ? 2 : 1); ++half) {
        epilogue.finish(tile, half, rows[0], sums[0]);
        // Also after the last half: without that, ptxas finds no free registers among the sums.
        rows[0] = rows[1];
#pragma unroll
        for (int i = 0; i < kPieceTokens / 2; ++i) sums[0][i] = sums[1][i];
      }
    }
    if (leads_group()) ptx::wait_for_stores_to_read();
  }

  template <class T>
  __device__ static void start_panel(HalfSums (&sums)[2], const Stage& stage, bool adds) {
    ptx::begin_products();
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        ptx::multiply<T, kAlong, kAlong>(sums[half],
                                         stage.weights.template operand<kAlong>(step, half * kProductRows),
                                         stage.tokens.template operand<kAlong>(step), adds || step > 0);
      }
    }
    ptx::commit_products();
  }
};

}  // namespace nearlight::convnext::wgmma
