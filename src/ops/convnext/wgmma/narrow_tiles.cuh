// What a narrow block's kernels share. A warpgroup keeps 64 tokens in registers and walks over the hidden
// channels, 64 at a time: a product, a pointwise step, and a product that sums into the tokens' channels. One
// ring brings first each warpgroup's tokens and then the weights, which all share.
#pragma once

#include "ops/convnext/wgmma/token_rows.cuh"

namespace nearlight::convnext::wgmma {

/// `Images` of [tokens, C] come with each tile, and `Vectors` of K floats with each sample.
template <int Columns, int Groups, int Images, int Vectors>
class NarrowTiles {
  static constexpr int kPanels = ceil_div(Columns, kPanelColumns);

 public:
  using Block = Roles<Groups>;
  using Tokens = Step[Columns / kStepDepth];

  struct Maps {
    CUtensorMap images[Images];
    CUtensorMap by_hidden;   // a weight of [K, C]
    CUtensorMap by_channel;  // a weight of [C, K]
  };

  /// A warpgroup's images, or 64 hidden channels of each weight.
  struct Stage {
    Panel<kGroupTokens> panels[2][kPanels];

    /// These two are operands over the channels.
    [[nodiscard]] __device__ std::uint64_t by_hidden(int step) const {
      return panels[0][step / kPanelSteps].template operand<kAlong>(step % kPanelSteps);
    }
    [[nodiscard]] __device__ std::uint64_t by_channel_transposed(int step) const {
      return panels[1][0].template operand<kDown>(step);
    }

    /// An operand over the hidden channels.
    [[nodiscard]] __device__ std::uint64_t by_channel(int step) const {
      return panels[1][0].template operand<kAlong>(step);
    }
  };

  struct Storage {
    Panel<kWarpRows> staging[Block::kWarps];
    Stages<Stage, 5> ring;
    alignas(16) float vectors[Groups][Vectors][kNarrowHidden];
  };

  using StageRing = Ring<decltype(Storage::ring)>;

  static CUtensorMap by_hidden(const OperandMatrix& weight) { return map_of(weight, kPanelColumns); }
  static CUtensorMap by_channel(const OperandMatrix& weight) { return map_of(weight, Columns); }

  /// A warpgroup calls take(images, their corner and place, the ring, vectors) for each of its tiles, and
  /// then end(). element(vector, sample, k) gives the vectors.
  template <class Element, class Take, class End>
  __device__ static void run(const Shape& shape, const NarrowRuns& runs, const Maps& maps, Storage& shared,
                             const Element& element, const Take& take, const End& end) {
    if (thread_index() == 0) shared.ring.start(Block::kWarps);
    Block::begin();
    Block::run([&] { feed(shape, runs, maps, shared); },
               [&](int group) {
                 StageRing ring(shared.ring);
                 int loaded_sample = -1;
#pragma unroll 1
                 for (int round = 0; round < runs.rounds; ++round) {
                   const int3 corner = corner_of(runs, round, group);
                   const int sample = min(corner.z, shape.batch - 1);
                   if (sample != loaded_sample)
                     load_vectors(shape, shared, group, loaded_sample = sample, element);
                   Tokens images[Images];
                   load_images(images, ring, group);
                   const int first_token = sample * shape.sample_tokens() + corner.y;
                   take(images, corner,
                        TokenRows{first_token, corner.z == sample ? (sample + 1) * shape.sample_tokens() : 0,
                                  0, shape.channels},
                        ring, shared.vectors[group]);
                 }
                 end();
               });
  }

 private:
  // The last block's tiles may lie beyond the batch, and read as zero.
  __device__ static int3 corner_of(const NarrowRuns& runs, int round, int group) {
    const int tile = (block_index() * runs.rounds + round) * Groups + group;
    return {0, tile % runs.tiles_per_sample * kGroupTokens, tile / runs.tiles_per_sample};
  }

  __device__ static void feed(const Shape& shape, const NarrowRuns& runs, const Maps& maps, Storage& shared) {
    StageRing ring(shared.ring);
    const auto load_panels = [&](const Panel<kGroupTokens>(&panels)[kPanels], const CUtensorMap& map,
                                 int3 corner) {
#pragma unroll
      for (int i = 0; i < kPanels; ++i)
        ring.load(panels[i].address(), map, {i * kPanelColumns, corner.y, corner.z});
    };
#pragma unroll 1
    for (int round = 0; round < runs.rounds; ++round) {
#pragma unroll 1
      for (int group = 0; group < Groups; ++group, ring.advance()) {
        const Stage& stage = ring.claim(Images * sizeof(Stage) / 2);
#pragma unroll
        for (int i = 0; i < Images; ++i)
          load_panels(stage.panels[i], maps.images[i], corner_of(runs, round, group));
      }
#pragma unroll 1
      for (int k = 0; k < shape.hidden; k += kPanelColumns, ring.advance()) {
        const Stage& stage = ring.claim(sizeof(Stage) / 2 + Columns * kRowBytes);
        load_panels(stage.panels[0], maps.by_hidden, {0, k, 0});
        ring.load(stage.panels[1][0].address(), maps.by_channel, {k, 0, 0});
      }
    }
  }

  template <class Element>
  __device__ static void load_vectors(const Shape& shape, Storage& shared, int group, int sample,
                                      const Element& element) {
    meet_group(group);
#pragma unroll
    for (int i = 0; i < Vectors * kNarrowHidden / kWarpgroup; ++i) {
      const int k = i / Vectors * kWarpgroup + thread_index() % kWarpgroup;
      shared.vectors[group][i % Vectors][k] = k < shape.hidden ? element(i % Vectors, sample, k) : 0.0F;
    }
    meet_group(group);
  }

  __device__ static void load_images(Tokens (&images)[Images], StageRing& ring, int group) {
    const auto pass_over = [&](int stages) {
#pragma unroll 1
      for (int i = 0; i < stages; ++i, ring.advance()) {
        static_cast<void>(ring.wait());
        ring.release();
      }
    };
    pass_over(group);
    const Stage& stage = ring.wait();
#pragma unroll
    for (int i = 0; i < Images; ++i) {
#pragma unroll
      for (int step = 0; step < Columns / kStepDepth; ++step)
        stage.panels[i][step / kPanelSteps].template load<kAlong>(images[i][step], step % kPanelSteps);
    }
    ptx::finish_reads();
    ring.release();
    ring.advance();
    pass_over(Groups - 1 - group);
  }
};

/// The thread's two columns of an octet of a vector.
__device__ inline float2 columns_of(const float* vector, int octet) {
  return load_pair(vector + 8 * octet + lane_index() % 4 * 2);
}

}  // namespace nearlight::convnext::wgmma
