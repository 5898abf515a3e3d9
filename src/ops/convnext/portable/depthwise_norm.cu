// u = depthwise7x7(x) + bd, then x̂ = (u − mean_c u)·r, for NCHW images.
//
// A block convolves 16 channels of one tile and writes u in x̂'s place. LayerNorm needs all channels, so the
// block that finishes a tile last normalises it, while L2 still holds it. Which block that is changes no bit.
//
// Another filter or norm takes u from `filter_image`, and `token_norm` normalises it.

#include "cuda/launch.cuh"
#include "cuda/ptx/grid_dependency.cuh"
#include "ops/convnext/norms.hpp"
#include "ops/convnext/portable/depthwise_tile.cuh"
#include "ops/convnext/portable/element_types.cuh"
#include "ops/convnext/portable/forward_steps.hpp"
#include "ops/convnext/portable/token_moments.cuh"

namespace nearlight::convnext::gpu {
namespace {
namespace depthwise_norm_kernel {

using namespace nearlight::cuda;

// Octets that a thread has in flight while it normalises.
constexpr int kBatch = 4;

template <class Residual>
struct SharedStorage {
  PaddedFilter filters[kDepthwiseChannels];
  HaloTile<Residual> x;
};

template <class Residual>
__device__ void convolve(const HaloTile<Residual>& x, const PaddedFilter& filter, Patch& u) {
  Octet taps[kFilterSize];
#pragma unroll
  for (int y = 0; y < kPatchRows + kFilterSize - 1; ++y) {
    const WindowRow window(x, y);
    if (y < kFilterSize) taps[y] = load_octet(filter.rows[y]);
#pragma unroll
    for (int r = 0; r < kPatchRows; ++r) {
      if (y < r || y - r >= kFilterSize) continue;
#pragma unroll
      for (int s = 0; s < kPatchColumns; ++s) {
#pragma unroll
        for (int j = 0; j < kFilterSize; ++j) u[r][s] = fmaf(taps[y - r][j], window[s + j], u[r][s]);
      }
    }
  }
}

// Calls use(values, channel) for every `lanes`-th octet of a token, from channel `first` on.
template <class T, class Use>
__device__ void for_each_octet(const T* token, int first, int channels, int lanes, const Use& use) {
  const int step = lanes * Octet::kSize;
  for (int start = first; start < channels; start += kBatch * step) {
    PackedOctet<T> packed[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (start + i * step < channels)
        packed[i] = PackedOctet<T>::template load<Cache::l2>(token, start + i * step);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (start + i * step < channels) use(packed[i].unpacked(), start + i * step);
    }
  }
}

__host__ __device__ int lanes_per_token(int channels) {
  int lanes = 1;
  while (lanes < kWarpSize && lanes * kBatch * Octet::kSize < channels) lanes *= 2;
  return lanes;
}

template <class T, class Tile>
__device__ void normalize(const ForwardCall& call, const Tile& tile, Norm norm) {
  const int channels = call.problem.shape.channels;
  const int lanes = lanes_per_token(channels);
  const int pixels = tile.pixels();
  for (int first_pixel = 0; first_pixel < pixels; first_pixel += kDepthwiseThreads / lanes) {
    const int pixel = first_pixel + thread_index() / lanes;
    const int token = tile.token(min(pixel, pixels - 1));
    T* values = static_cast<T*>(call.scratch.normalized) + static_cast<std::int64_t>(token) * channels;
    const int first = pixel < pixels ? thread_index() % lanes * Octet::kSize : channels;

    TokenMoments moments(pixel < pixels ? load_octet<Cache::l2>(values) : Octet{});
    for_each_octet(values, first, channels, lanes, [&](const Octet& u, int /*channel*/) { moments.add(u); });
    moments.join(lanes, channels);
    const float rstd =
        rsqrtf(spread_of(norm, channels, moments.mean(), moments.variance()) + call.problem.norm_eps);
    if (first == 0) call.scratch.rstd[token] = rstd;
    for_each_octet(values, first, channels, lanes, [&](Octet u, int channel) {
#pragma unroll
      for (int i = 0; i < Octet::kSize; ++i)
        u[i] = (norm == Norm::layer ? moments.centred(u[i]) : u[i]) * rstd;
      store_octet(values + channel, u);
    });
  }
}

// Tells every thread whether the tile's other groups of channels are all written.
__device__ bool is_last_of_tile(unsigned* groups_done, int groups) {
  __syncthreads();
  bool last = false;
  if (thread_index() == 0) {
    ptx::wait_for_previous_kernel();
    __threadfence();
    last = atomicAdd(groups_done, 1U) + 1 == static_cast<unsigned>(groups);
    if (last) __threadfence();
  }
  return __syncthreads_or(last ? 1 : 0) != 0;
}

template <class T, class Residual>
__global__ void __launch_bounds__(kDepthwiseThreads, 4)
    depthwise_norm(const __grid_constant__ ForwardCall call) {
  __shared__ SharedStorage<Residual> shared;
  ptx::let_next_kernel_start();
  const ForwardProblem& problem = call.problem;
  const int groups = ceil_div(problem.shape.channels, kDepthwiseChannels);
  const int first_channel = block_index() % groups * kDepthwiseChannels;
  const ImageTile tile(problem.shape, block_index() / groups, first_channel);
  load_filters(shared.filters, problem.parameters.dwconv_weight, first_channel, problem.shape.channels);
  tile.load_planar_halo(shared.x, static_cast<const Residual*>(problem.x.data));
  ptx::commit_copies();
  const float bias =
      problem.parameters.dwconv_bias[min(first_channel + patch_channel(), problem.shape.channels - 1)];
  ptx::wait_for_copies<0>();
  __syncthreads();

  if (tile.warp_has_pixels()) {
    Patch u;
#pragma unroll
    for (int i = 0; i < kPatchRows * kPatchColumns; ++i) u[i / kPatchColumns][i % kPatchColumns] = bias;
    convolve(shared.x, shared.filters[patch_channel()], u);
    tile.store_nhwc_patch(u, static_cast<T*>(call.scratch.normalized));
  }
  if (is_last_of_tile(call.scratch.groups_done + block_index() / groups, groups))
    normalize<T>(call, tile, Norm::layer);
}

struct TokenRun {
  int first;
  int count;

  [[nodiscard]] __device__ int pixels() const { return count; }
  [[nodiscard]] __device__ int token(int i) const { return first + i; }
};

template <class T>
__global__ void __launch_bounds__(kDepthwiseThreads)
    token_norm(const __grid_constant__ ForwardCall call, int block_tokens) {
  // Backwards, since the end of u is what L2 still holds.
  const int first = (static_cast<int>(gridDim.x) - 1 - block_index()) * block_tokens;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  normalize<T>(call, TokenRun{first, min(block_tokens, call.problem.shape.tokens() - first)},
               call.problem.norm);
}

}  // namespace depthwise_norm_kernel
}  // namespace

void launch_depthwise_norm(const ForwardCall& call, StreamView stream) {
  using namespace depthwise_norm_kernel;
  const Shape& shape = call.problem.shape;
  const std::int64_t groups = ceil_div(shape.channels, kDepthwiseChannels);
  with_branch_and_residual(call.problem, [&]<class T, class Residual>(T, Residual) {
    launch<depthwise_norm<T, Residual>>(
        {"depthwise_norm", stream, groups * depthwise_tiles(shape), kDepthwiseThreads}, call);
  });
}

void launch_token_norm(const ForwardCall& call, StreamView stream) {
  using namespace depthwise_norm_kernel;
  const int block_tokens = kDepthwiseThreads / lanes_per_token(call.problem.shape.channels);
  with_element_type(call.problem.dtype, [&]<class T>(T) {
    launch<token_norm<T>>(
        {"token_norm", stream, ceil_div(call.problem.shape.tokens(), block_tokens), kDepthwiseThreads}, call,
        block_tokens);
  });
}

}  // namespace nearlight::convnext::gpu
