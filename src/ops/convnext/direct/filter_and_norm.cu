// u = depthwise(x) + bd, with a thread for eight channels of a pixel; then the norm, with a warp for a token.

#include "cuda/launch.cuh"
#include "cuda/ptx/grid_dependency.cuh"
#include "cuda/reduce.cuh"
#include "ops/convnext/direct/elements.cuh"
#include "ops/convnext/direct/steps.hpp"

namespace nearlight::convnext::direct {
namespace {
namespace filter_and_norm_kernels {

using namespace nearlight::cuda;

constexpr int kThreads = 128;
constexpr int kChannels = 32;
constexpr int kOctets = kChannels / Octet::kSize;
constexpr int kPixels = kThreads / kOctets;
constexpr int kWarps = kThreads / kWarpSize;

using Taps = float[kLongestFilter * kLongestFilter][kChannels + 4];

// `count` numbers from `first` on are the filters of the block's channels.
template <class T>
__device__ void transpose_filters(Taps& to, const void* weight, int first, int count, int taps) {
#pragma unroll 2
  for (int start = thread_index() * Octet::kSize; start < count; start += kThreads * Octet::kSize) {
    const Octet values = octet_at<T>(weight, first + start);
#pragma unroll
    for (int i = 0; i < Octet::kSize; ++i) to[(start + i) % taps][(start + i) / taps] = values[i];
  }
  __syncthreads();
}

// The standard filter's loops unroll, so that many loads are in flight.
template <class T, bool IsStandard>
__global__ void __launch_bounds__(kThreads, 3) direct_filter(const __grid_constant__ Call call) {
  __shared__ __align__(16) Taps taps;
  const Shape& shape = call.problem.shape;
  const FilterAxis rows = IsStandard ? FilterAxis{} : shape.filter.rows;
  const FilterAxis columns = IsStandard ? FilterAxis{} : shape.filter.columns;
  const int tap_count = rows.taps * columns.taps;
  const int groups = ceil_div(shape.channels, kChannels);
  const int first_channel = block_index() % groups * kChannels;
  const int own = thread_index() % kOctets * Octet::kSize;
  const int channel = min(first_channel + own, shape.channels - Octet::kSize);
  const int token = block_index() / groups * kPixels + thread_index() / kOctets;
  const int weights = min(kChannels, shape.channels - first_channel) * tap_count;
  prefetch_at<T>(call.parameters.dwconv_weight,
                 first_channel * tap_count + min(thread_index() * 32, weights - 1));
  prefetch_at<T>(call.parameters.dwconv_bias, channel);
  // Waiting first keeps the kernels of later blocks off the GPU.
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  Octet sums = octet_at<T>(call.parameters.dwconv_bias, channel);
  transpose_filters<T>(taps, call.parameters.dwconv_weight, first_channel * tap_count, weights, tap_count);
  if (token >= shape.tokens() || first_channel + own >= shape.channels) return;

  const int h = token / shape.width % shape.height;
  const int w = token % shape.width;
  const std::int64_t centre = std::int64_t{token} * shape.channels + channel;
#pragma unroll
  for (int i = 0; i < rows.taps; ++i) {
    const int down = i * rows.dilation - rows.padding;
    const bool has_row = static_cast<unsigned>(h + down) < static_cast<unsigned>(shape.height);
    const std::int64_t row = centre + std::int64_t{down} * shape.width * shape.channels;
    PackedOctet<T> window[kLongestFilter];
#pragma unroll
    for (int j = 0; j < kLongestFilter; ++j) {
      const int across = j * columns.dilation - columns.padding;
      const bool exists = has_row && j < columns.taps &&
                          static_cast<unsigned>(w + across) < static_cast<unsigned>(shape.width);
      window[j] = exists ? PackedOctet<T>::load(call.problem.x.data, row + across * shape.channels)
                         : PackedOctet<T>{};
    }
#pragma unroll
    for (int j = 0; j < kLongestFilter; ++j) {
      if (j >= columns.taps) break;
      const Octet x = window[j].unpacked();
      const Octet tap = load_octet(&taps[i * columns.taps + j][own]);
#pragma unroll
      for (int c = 0; c < Octet::kSize; ++c) sums[c] = fmaf(tap[c], x[c], sums[c]);
    }
  }
  store_octet(call.filtered + centre, sums);
}

template <class Visit>
__device__ void for_each_octet(int channels, const Visit& visit) {
#pragma unroll 4
  for (int c = lane_index() * Octet::kSize; c < channels; c += kWarpSize * Octet::kSize) visit(c);
}

template <class Term>
__device__ float sum_over_token(const float* u, int channels, const Term& term) {
  float sum = 0;
  for_each_octet(channels, [&](int c) {
    const Octet values = load_octet(u + c);
#pragma unroll
    for (const float value : values.values) sum += term(value);
  });
  return sum_over_lanes(sum);
}

template <class T>
__global__ void __launch_bounds__(kThreads) direct_norm(const __grid_constant__ Call call) {
  ptx::let_next_kernel_start();
  const ForwardProblem& problem = call.problem;
  const int channels = problem.shape.channels;
  const int token = block_index() * kWarps + warp_index();
  if (token == 0) {
    for_each_octet(channels, [&](int c) {
      prefetch_at<T>(call.parameters.norm_weight, c);
      prefetch_at<T>(call.parameters.norm_bias, c);
    });
  }
  ptx::wait_for_previous_kernel();
  if (token >= problem.shape.tokens()) return;

  const std::int64_t first = std::int64_t{token} * channels;
  const float* u = call.filtered + first;
  const auto count = static_cast<float>(channels);
  const float mean = problem.norm == Norm::rms
                         ? 0.0F
                         : sum_over_token(u, channels, [](float value) { return value; }) / count;
  const float squares =
      sum_over_token(u, channels, [&](float value) { return (value - mean) * (value - mean); });
  const float rstd = rsqrtf(squares / (problem.norm == Norm::simple ? count - 1 : count) + problem.norm_eps);
  const float centre = problem.norm == Norm::layer ? mean : 0.0F;
  for_each_octet(channels, [&](int c) {
    Octet values = load_octet(u + c);
    const Octet weight = octet_at<T>(call.parameters.norm_weight, c);
    const Octet bias = octet_at<T>(call.parameters.norm_bias, c);
#pragma unroll
    for (int i = 0; i < Octet::kSize; ++i) values[i] = fmaf((values[i] - centre) * rstd, weight[i], bias[i]);
    store_octet(static_cast<T*>(call.normalized) + first + c, values);
  });
}

}  // namespace filter_and_norm_kernels
}  // namespace

void launch_filter_and_norm(const Call& call, StreamView stream) {
  using namespace filter_and_norm_kernels;
  const Shape& shape = call.problem.shape;
  const std::int64_t groups = ceil_div(shape.channels, kChannels);
  const Launch filter{"direct_filter", stream, groups * ceil_div(shape.tokens(), kPixels), kThreads};
  cuda::with_element_type(call.problem.dtype, [&]<class T>(T) {
    if (shape.has_standard_filter()) {
      launch<direct_filter<T, true>>(filter, call);
    } else {
      launch<direct_filter<T, false>>(filter, call);
    }
    launch<direct_norm<T>>({"direct_norm", stream, ceil_div(shape.tokens(), kWarps), kThreads}, call);
  });
}

}  // namespace nearlight::convnext::direct
