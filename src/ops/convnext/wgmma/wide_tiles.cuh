// A product over the hidden channels whose tiles are 128 tokens by 192 or 256 channels. Two warpgroups share
// each tile. A cluster's two blocks take neighbouring tokens and share the weights, or the two halves of the
// channels and share the tokens.
#pragma once

#include "ops/convnext/wgmma/token_rows.cuh"

namespace nearlight::convnext::wgmma {

struct WideTiles {
  CUtensorMap tokens;
  CUtensorMap weights;
  int channel_tiles;
  bool shares_tokens;
  int jobs;  // of a cluster

  template <class Problem>
  static WideTiles of(const Problem& problem, const void* tokens, const OperandMatrix& weights,
                      bool shares_tokens) {
    const Shape& shape = problem.shape;
    const int rows = ceil_div(shape.tokens(), kWideTokens);
    return {tensor_map({tokens, problem.dtype, 1, shape.tokens(), shape.hidden}, kWideTokens / 2),
            map_of(weights, tile_channels(shape) / 2), channel_tiles_of(shape), shares_tokens,
            shares_tokens ? rows : ceil_div(rows, 2) * channel_tiles_of(shape)};
  }

  template <class Storage>
  [[nodiscard]] Launch launch(const char* name, int multiprocessors, StreamView stream) const {
    return Roles<2>::launch<Storage>(name, stream, 2 * std::clamp(multiprocessors / 2, 1, jobs), 2);
  }

  /// Calls visit(first token, first channel) for the block's tiles. It goes backwards, since the end of what
  /// the last kernel wrote is still in L2. A tile may lie beyond the tokens.
  template <int Columns, class Visitor>
  __device__ void for_each(const Visitor& visit) const {
    const int rank = ptx::rank_in_cluster();
#pragma unroll 1
    for (int job = jobs - 1 - block_index() / 2; job >= 0; job -= static_cast<int>(gridDim.x) / 2) {
      visit((shares_tokens ? job : job / channel_tiles * 2 + rank) * kWideTokens,
            (shares_tokens ? rank : job % channel_tiles) * Columns);
    }
  }

  /// more(stage, the tile's first sample, first hidden channel, counter) loads the `more_bytes` that a stage
  /// has besides its operands.
  template <int Columns, class Storage, class More>
  __device__ void feed(const Shape& shape, Storage& storage, int more_bytes, const More& more) const {
    Ring ring(storage);
    for_each<Columns>([&](int first_token, int first_channel) {
      std::uint32_t sample = first_token / shape.sample_tokens();
      ptx::pin(sample);  // or it would be divided out for every stage
#pragma unroll 1
      for (int k = 0; k < shape.hidden; k += kPanelColumns, ring.advance()) {
        auto& stage = ring.claim((kWideTokens + Columns) * kRowBytes + more_bytes);
        ring.load_halves(stage.tokens.address(), tokens, {k, first_token, 0}, kWideTokens / 2, shares_tokens);
        ring.load_halves(stage.weights.address(), weights, {k, first_channel, 0}, Columns / 2,
                         !shares_tokens);
        more(stage, static_cast<int>(sample), k, ring.counter());
      }
    });
  }
};

template <int Columns>
inline constexpr int kWideStages = Columns == 256 ? 4 : 5;

}  // namespace nearlight::convnext::wgmma
