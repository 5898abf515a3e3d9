// The short kernel's depthwise step, for one channel of NCHW images. With few pixels, it keeps more threads
// busy than strips do. The rows of all samples follow each other as one list of quads, which are four pixels
// each, and a thread takes a quad at a time. With v = du[h + 3 − i, w + 3 − j],
//   dx[h, w] = dy[h, w] + Σ Wd[i, j] · v,   dWd[i, j] = Σ x[h, w] · v.
#pragma once

#include "cuda/element.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/relaxed.cuh"
#include "cuda/reduce.cuh"
#include "ops/convnext/hopper/steps.hpp"

namespace nearlight::convnext::hopper {

using namespace nearlight::cuda;

inline constexpr int kQuadThreads = 256;

// du passes between blocks with no barrier, whose fence would take longer than the data. Its reader first
// fills its place with a NaN that no value of du has, and later reads until that is gone.
inline constexpr unsigned kMissing = 0xffffffffU;

__device__ inline uint4* own_quads(const Call& call) {
  return reinterpret_cast<uint4*>(call.scratch.grad_conv) + block_index() * call.plan.quads;
}

/// A barrier over the grid must follow.
__device__ inline void mark_quads_missing(const Call& call, int threads) {
#pragma unroll 1
  for (int quad = thread_index(); quad < call.plan.quads; quad += threads)
    own_quads(call)[quad] = {kMissing, kMissing, kMissing, kMissing};
}

/// Brings the block's channel of du. A barrier must follow.
__device__ inline void await_quads(const Call& call, float4* to) {
  constexpr int kBatch = 4;
  const auto is_missing = [](const uint4& words) {
    return max(max(words.x, words.y), max(words.z, words.w)) == kMissing;
  };
#pragma unroll 1
  for (int first = thread_index(); first < call.plan.quads; first += kBatch * kQuadThreads) {
    uint4 quads[kBatch] = {};
    bool waits[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) waits[i] = first + i * kQuadThreads < call.plan.quads;
    while (waits[0] || waits[1] || waits[2] || waits[3]) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (waits[i]) quads[i] = ptx::load_relaxed(own_quads(call) + first + i * kQuadThreads);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) waits[i] = is_missing(quads[i]);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kQuadThreads < call.plan.quads)
        reinterpret_cast<uint4*>(to)[first + i * kQuadThreads] = quads[i];
    }
  }
}

/// Stores du of an even token and the next. Zeros complete a row's last quad. The channels are `first` plus
/// each of `offset_of(0)` to `offset_of(3)`.
template <class Offset>
__device__ void store_planar_pairs(const Call& call, int first, const Offset& offset_of, int token,
                                   const float2 (&pairs)[4]) {
  const Plan& plan = call.plan;
  auto row = static_cast<unsigned>(token);
  const auto column = static_cast<int>(plan.per_row.split(row));
  const std::int64_t stride = std::int64_t{plan.quads} * kQuad;
  float* own = call.scratch.grad_conv + first * stride + std::int64_t{row} * plan.row_quads * kQuad + column;
  const bool pads = column % kQuad == 0 && column + 2 == call.problem.shape.width;
#pragma unroll
  for (int n = 0; n < 4; ++n) {
    auto* to = reinterpret_cast<uint2*>(own + offset_of(n) * stride);
    ptx::store_relaxed(
        to, {min(__float_as_uint(pairs[n].x), kMissing - 1), min(__float_as_uint(pairs[n].y), kMissing - 1)});
    if (pads) ptx::store_relaxed(to + 1, {});
  }
}

struct QuadMemory {
  alignas(16) float taps[kFilterSize][8];
  float4 zeros[3];  // stand for a row outside the image
  float warp_sums[kQuadThreads / kWarpSize][kDepthwiseSums];

  /// For threads 0 to 63 of a block. A barrier must follow.
  __device__ void load_filter(const BackwardProblem& problem) {
    const int index = thread_index();
    if (index < kFilterTaps) {
      ptx::copy_async_4(ptx::shared_address(&taps[index / kFilterSize][index % kFilterSize]),
                        problem.parameters.dwconv_weight + block_index() * kFilterTaps + index, true);
    }
    if (index < 3) zeros[index] = {};
  }
};

/// A quad's place in the images of the block's channel.
struct QuadPlace {
  std::int64_t offset;
  unsigned row;  // in its sample
  int column;

  __device__ static QuadPlace of(const Call& call, int quad) {
    const Shape& shape = call.problem.shape;
    auto row = static_cast<unsigned>(quad);
    const int column = static_cast<int>(call.plan.per_row_quads.split(row)) * kQuad;
    unsigned sample = row;
    row = call.plan.per_height.split(sample);
    return {(std::int64_t{sample} * kChannels + block_index()) * shape.sample_tokens() +
                (row * shape.width + column),
            row, column};
  }
};

class Quad {
 public:
  /// Starts the loads of x and dy, unless the quad lies beyond the images.
  __device__ Quad(const Call& call, int quad) : place_(QuadPlace::of(call, quad)) {
    if (quad >= call.plan.quads) return;
    load(call, x_, call.problem.x);
    load(call, grad_x_, call.problem.grad_y);
  }

  /// Stores dx and adds to the sums. `grad_conv` points at this quad of du, amid its rows.
  __device__ void run(const Call& call, const QuadMemory& memory, const float4* grad_conv,
                      float (&sums)[kDepthwiseSums]) {
    const Shape& shape = call.problem.shape;
    const bool has_left = place_.column > 0;
    const bool has_right = place_.column + kQuad < shape.width;
    float4 sides[2][2] = {};  // for two rows in turn
#pragma unroll
    for (int i = 0; i < kFilterSize; ++i) {
      const int down = kFilterReach - i;
      const bool inside = down == 0 || place_.row + down < static_cast<unsigned>(shape.height);
      const float4* row = inside ? grad_conv + down * call.plan.row_quads : &memory.zeros[1];
      auto& [left, right] = sides[i % 2];
      if (has_left) left = row[-1];
      const float4 own = row[0];
      if (has_right) right = row[1];
      const float window[] = {left.y, left.z, left.w, own.x, own.y, own.z, own.w, right.x, right.y, right.z};
      const Octet taps = load_octet(memory.taps[i]);
      // Neighbouring instructions share an operand, or the registers' banks cannot keep up.
#pragma unroll
      for (int u = 0; u < kQuad + kFilterSize - 1; ++u) {
#pragma unroll
        for (int s = 0; s < kQuad; ++s) {
          const int j = s + kFilterSize - 1 - u;
          if (j < 0 || j >= kFilterSize) continue;
          grad_x_[s] = fmaf(window[u], taps[j], grad_x_[s]);
          sums[i * kFilterSize + j] = fmaf(window[u], x_[s], sums[i * kFilterSize + j]);
        }
      }
      if (down == 0) sums[kFilterTaps] += (own.x + own.y) + (own.z + own.w);
    }
    float* to = static_cast<float*>(call.problem.grad_x.data) + place_.offset;
    if (shape.width % kQuad == 0) {
      *reinterpret_cast<float4*>(to) = {grad_x_[0], grad_x_[1], grad_x_[2], grad_x_[3]};
    } else {
      *reinterpret_cast<float2*>(to) = {grad_x_[0], grad_x_[1]};
      if (has_right) *reinterpret_cast<float2*>(to + 2) = {grad_x_[2], grad_x_[3]};
    }
  }

 private:
  __device__ void load(const Call& call, float (&to)[kQuad], const Image& image) const {
    const float* from = static_cast<const float*>(image.data) + place_.offset;
    const int width = call.problem.shape.width;
    if (width % kQuad == 0) {
      reinterpret_cast<float4&>(to) = *reinterpret_cast<const float4*>(from);
    } else {
      reinterpret_cast<float2*>(to)[0] = *reinterpret_cast<const float2*>(from);
      if (place_.column + kQuad < width)
        reinterpret_cast<float2*>(to)[1] = *reinterpret_cast<const float2*>(from + 2);
    }
  }

  QuadPlace place_;
  alignas(16) float x_[kQuad] = {};
  alignas(16) float grad_x_[kQuad] = {};
};

/// Adds up the sums of the block's first `kQuadThreads` threads. Thread i gets sum i.
__device__ inline float add_up_quad_sums(const float (&sums)[kDepthwiseSums], QuadMemory& memory,
                                         int barrier) {
#pragma unroll
  for (int first = 0; first < kDepthwiseSums; first += kWarpSize) {
    float octets[4] = {};
#pragma unroll
    for (int octet = 0; octet < 4; ++octet) {
      if (first + 8 * octet >= kDepthwiseSums) continue;
      float terms[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) terms[i] = sums[min(first + 8 * octet + i, kDepthwiseSums - 1)];
      octets[octet] = scatter_sums<1>(terms);
    }
    const float sum = scatter_sums<8>(octets);
    if (first + lane_index() < kDepthwiseSums) memory.warp_sums[warp_index()][first + lane_index()] = sum;
  }
  ptx::meet(barrier, kQuadThreads);
  float total = 0;
  if (thread_index() >= kDepthwiseSums) return total;
#pragma unroll
  for (int warp = 0; warp < kQuadThreads / kWarpSize; ++warp) total += memory.warp_sums[warp][thread_index()];
  return total;
}

}  // namespace nearlight::convnext::hopper
