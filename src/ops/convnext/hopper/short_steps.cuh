// The arithmetic of `short_backward`, from G W2 to du.
#pragma once

#include "ops/convnext/hopper/response.cuh"
#include "ops/convnext/hopper/short_block.cuh"
#include "ops/convnext/portable/gelu.cuh"

namespace nearlight::convnext::hopper {

inline constexpr int kTileSteps = kTileTokens / kStepDepth;

/// A thread's share of dZ = direct · κ + through_norm · g·q, as in the sums of a product.
class HiddenTile {
 public:
  __device__ explicit HiddenTile(const ShortBlock& block) : block_(block) {}

  /// Leaves A in the place of Z, and the tile's part of s beside it.
  __device__ void activate(const Response& response) {
    ShortMemory& memory = block_.memory;
    start_product<Split, Split, kChannels>(direct_, memory.weight.address(),
                                           memory.images[block_.warpgroup].address(), false);
    ptx::wait_for_products<0>(direct_);
    ptx::wait_for_copies<0>();
    block_.meet_warpgroup();
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step) {
      const Octet z = read_transposed(block_.hidden_tile(block_.warpgroup), kPlaneBytes, step);
#pragma unroll
      for (int i = 0; i < Octet::kSize; ++i) through_norm_[step * Octet::kSize + i] = z[i];
    }
    block_.meet_warpgroup();
    // A / g is at most 1, where A times its slope might underflow.
    const float per_norm[2] = {ptx::reciprocal_approx(norm_of(response, 0)),
                               ptx::reciprocal_approx(norm_of(response, 1))};
    float s[2] = {};
    gpu::with_gelu(block_.call.problem.gelu, [&](auto known) {
      for_each_step([&](Octet& direct, Octet& through_norm, Octet& activated) {
#pragma unroll
        for (int i = 0; i < Octet::kSize; ++i) {
          const gpu::Activation activation = gpu::precise_gelu<known()>(through_norm[i]);
          activated[i] = activation.value;
          s[i / 2 % 2] = fmaf(direct[i], activation.value, s[i / 2 % 2]);
          direct[i] *= activation.slope;
          through_norm[i] = activation.value * per_norm[i / 2 % 2] * activation.slope;
        }
      });
    });
    store_sums(s);
  }

  /// Leaves dZ in the place of A, and the tile's part of db1 beside it.
  __device__ void differentiate(const Response& response, const float (&factors)[2]) {
    const float gains[2] = {response.gain(0), response.gain(1)};
    const float weights[2] = {factors[0] * norm_of(response, 0), factors[1] * norm_of(response, 1)};
    float bias[2] = {};
    for_each_step([&](Octet& direct, Octet& through_norm, Octet& grad) {
#pragma unroll
      for (int i = 0; i < Octet::kSize; ++i) {
        grad[i] = fmaf(direct[i], gains[i / 2 % 2], through_norm[i] * weights[i / 2 % 2]);
        bias[i / 2 % 2] += grad[i];
      }
    });
    store_sums(bias);
    block_.meet_warpgroup();
  }

 private:
  __device__ static float norm_of(const Response& response, int h) {
    return fmaxf(response.norm[h], FLT_MIN);
  }

  // visit(direct, through_norm, operand) for the steps of 16 tokens that the range has.
  template <class Visitor>
  __device__ void for_each_step(const Visitor& visit) {
    const std::uint32_t tile = ptx::shared_address(block_.hidden_tile(block_.warpgroup));
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step) {
      if (step * kStepDepth >= block_.own_tokens()) break;
      Octet operand;
      visit(reinterpret_cast<Octet*>(direct_)[step], reinterpret_cast<Octet*>(through_norm_)[step], operand);
      std::uint32_t planes[2][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Split::Pair pair = Split::round(operand[2 * i], operand[2 * i + 1]);
        planes[0][i] = pair.planes[0];
        planes[1][i] = pair.planes[1];
      }
      ptx::store_matrices(tile + fragment_offset<4>(step), planes[0]);
      ptx::store_matrices(tile + kPlaneBytes + fragment_offset<4>(step), planes[1]);
    }
    ptx::publish_operands();
  }

  __device__ void store_sums(const float (&shares)[2]) const {
    const float2 sums{sum_over_lanes<1, 4>(shares[0]), sum_over_lanes<1, 4>(shares[1])};
    if (lane_index() % 4 == 0) block_.memory.hidden_sums[block_.warpgroup][ShortBlock::index() / 4] = sums;
  }

  const ShortBlock& block_;
  float direct_[32];
  float through_norm_[32];
};

/// Each of four lanes takes one tile's sums.
__device__ inline void read_hidden_sums(float (&shares)[2], const ShortBlock& block) {
  const int tile = lane_index() % kShortTiles;
  const float2 sums =
      tile < block.tiles() ? block.memory.hidden_sums[tile][ShortBlock::index() / 4] : float2{};
  shares[0] = sums.x;
  shares[1] = sums.y;
}

__device__ inline void publish_s(const ShortBlock& block, const Response& response) {
  const Scratch& scratch = block.call.scratch;
  float shares[2];
  read_hidden_sums(shares, block);
  float grn_weight[2] = {};
  response.publish(scratch, TokenSplit::meeting(ShortBlock::worker(), block.sample), ShortBlock::channel(),
                   shares, grn_weight);
  store_hidden_pair(scratch.grn_weight, ShortBlock::worker(), ShortBlock::channel(), grn_weight);
}

__device__ inline void store_project_bias(const ShortBlock& block, float scale) {
  constexpr int kRows = kChannels / kShortSlices;
  const int row = ShortBlock::index() % kRows;
  const int part = ShortBlock::index() / kRows;
  if (part >= kFeeds) return;
  float sum = 0;
#pragma unroll
  for (int first = 0; first < kShortTiles; first += kFeeds)
    sum += first + part < block.tiles() ? block.memory.image_sums[first + part][row] : 0.0F;
  block.call.scratch
      .project_bias[(ShortBlock::worker() * kFeeds + part) * kChannels + ShortBlock::slice() * kRows + row] =
      sum * scale;
}

__device__ inline void store_expand_bias(const ShortBlock& block) {
  float shares[2];
  read_hidden_sums(shares, block);
  const float bias[2] = {sum_over_lanes<1, 4>(shares[0]), sum_over_lanes<1, 4>(shares[1])};
  store_hidden_pair(block.call.scratch.expand_bias, ShortBlock::worker(), ShortBlock::channel(), bias);
}

/// P or Q, of which two warpgroups take half of the channels each.
__device__ inline void sum_over_tokens(const ShortBlock& block, float* parts, float2 gains) {
  const int first_column = block.first_own_channel();
  float sums[32] = {};
#pragma unroll 1
  for (int step = 0; step * kStepDepth < block.tokens; ++step) {
    const int tile = step / kTileSteps;
    const int offset = step % kTileSteps * kStepDepth * 2;
    const std::uint64_t hidden = ptx::swizzled_operand(ptx::shared_address(block.hidden_tile(tile)) + offset);
    const std::uint64_t image =
        ptx::swizzled_operand(block.memory.images[tile].address() + first_column * kRowBytes + offset);
    ptx::begin_products();
    for_each_term<2, 2>([&](int plane_a, int plane_b) {
      ptx::multiply<Split::Half, ptx::Depth::along_rows, ptx::Depth::along_rows>(
          sums, hidden + plane_a * kPlaneBytes / 16, image + plane_b * kPlaneBytes / 16, true);
    });
    ptx::commit_products();
  }
  ptx::wait_for_products<0>(sums);
#pragma unroll
  for (int i = 0; i < 32; ++i) sums[i] *= i / 2 % 2 == 0 ? gains.x : gains.y;
  deposit_sums(weight_part(parts, ShortBlock::worker(), ShortBlock::channel(), first_column), sums, false);
}

// The parts of e are [tile, unit of tokens, slice, half of c, thread] vectors of two channels of two tokens.
inline constexpr int kUnitVectors = kShortSlices * 2 * kWarpgroup;
static_assert(kShortSlices * kShortUnit == kTileTokens, "a block takes one unit of each tile");

__device__ inline float4* tile_parts(const ShortBlock& block) {
  const int tile = ShortBlock::worker() * block.call.plan.worker_tiles + block.warpgroup;
  return reinterpret_cast<float4*>(block.call.scratch.grad_normalized) + tile * kShortSlices * kUnitVectors +
         ShortBlock::index();
}

/// The slice's part of e = dZ V, for the warpgroup's tile.
__device__ inline void send_grad_normalized(const ShortBlock& block) {
  float4* to = tile_parts(block) + ShortBlock::slice() * 2 * kWarpgroup;
#pragma unroll 1
  for (int half = 0; half < 2; ++half) {
    float part[32];
    start_product<Split, Split, kShortHidden>(part,
                                              block.memory.weight.address() + half * kShortHidden * kRowBytes,
                                              ptx::shared_address(block.hidden_tile(block.warpgroup)), false);
    ptx::wait_for_products<0>(part);
#pragma unroll
    for (int unit = 0; unit < kShortSlices; ++unit) {
      if (unit * kShortUnit < block.own_tokens())
        ptx::store_in_l2(to + unit * kUnitVectors + half * kWarpgroup, vector_of(part, unit));
    }
  }
}

/// LayerNorm's backward step. A thread has four channels of two tokens.
class NormStep {
 public:
  __device__ explicit NormStep(const ShortBlock& block)
      : block_(block),
        token_(block.warpgroup * kTileTokens + ShortBlock::slice() * kShortUnit + lane_index() % 4 * 2) {
    if (token_ >= block.tokens) return;
    const BackwardProblem& problem = block.call.problem;
#pragma unroll
    for (int n = 0; n < 4; ++n)
      normalized_[n] =
          __ldg(reinterpret_cast<const float2*>(block.at(problem.normalized, channel(n), token_)));
    const float* deviation = problem.rstd.values + block.first_token() + token_;
    deviation_ = {__ldg(deviation), __ldg(deviation + 1)};
  }

  __device__ void run() const {
    if (ShortBlock::slice() * kShortUnit >= block_.own_tokens()) return;
    const float4* from = tile_parts(block_) + ShortBlock::slice() * kUnitVectors;
    float4 halves[2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kShortSlices; ++i) halves[i % 2] = halves[i % 2] + __ldcg(from + i * kWarpgroup);
    const float2 e[4] = {{halves[0].x, halves[0].y},
                         {halves[0].z, halves[0].w},
                         {halves[1].x, halves[1].y},
                         {halves[1].z, halves[1].w}};
    float4 sums{};
#pragma unroll
    for (int n = 0; n < 4; ++n)
      sums = sums + float4{e[n].x, e[n].y, e[n].x * normalized_[n].x, e[n].y * normalized_[n].y};
    const float4 means = average_over_channels(sums);
    if (token_ >= block_.tokens) return;
    const Call& call = block_.call;
    const float2 r{inverse_deviation(call.problem.rstd, deviation_.x),
                   inverse_deviation(call.problem.rstd, deviation_.y)};
    const int token = block_.first_token() + token_;
    float2 du[4];
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      du[n] = {r.x * fmaf(-normalized_[n].x, means.z, e[n].x - means.x),
               r.y * fmaf(-normalized_[n].y, means.w, e[n].y - means.y)};
    }
    if (call.plan.has_quads())
      return store_planar_pairs(call, channel(0), [](int n) { return offset_of(n); }, token, du);
    float* own = call.scratch.grad_conv + token * kChannels + channel(0);
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      own[offset_of(n)] = du[n].x;
      own[offset_of(n) + kChannels] = du[n].y;
    }
  }

 private:
  __device__ static int offset_of(int n) { return n / 2 * kPanelColumns + n % 2 * 8; }
  __device__ static int channel(int n) {
    return ShortBlock::index() / kWarpSize * 16 + lane_index() / 4 + offset_of(n);
  }

  [[nodiscard]] __device__ float4 average_over_channels(float4 sums) const {
    auto& warp_sums = block_.memory.token_sums[block_.warpgroup];
    sums = {sum_over_lanes<4>(sums.x), sum_over_lanes<4>(sums.y), sum_over_lanes<4>(sums.z),
            sum_over_lanes<4>(sums.w)};
    if (lane_index() < 4) warp_sums[ShortBlock::index() / kWarpSize][lane_index()] = sums;
    block_.meet_warpgroup();
    float4 total{};
#pragma unroll
    for (const auto& warp : warp_sums) total = total + warp[lane_index() % 4];
    return {total.x / kChannels, total.y / kChannels, total.z / kChannels, total.w / kChannels};
  }

  const ShortBlock& block_;
  int token_;  // in the range
  float2 normalized_[4] = {};
  float2 deviation_{};
};

}  // namespace nearlight::convnext::hopper
