// LayerNorm's backward step for any width, turning d = dZ W1 into du in place.
//
// A block takes 32 tokens and reads them twice, the second time from cache: first eight lanes a token, for
// its means; then a thread eight channels, for du and the sums over tokens.

#include "cuda/launch.cuh"
#include "cuda/operand.cuh"
#include "cuda/ptx/grid_dependency.cuh"
#include "cuda/reduce.cuh"
#include "ops/convnext/cuda/backward_steps.hpp"
#include "ops/convnext/cuda/norm_step.cuh"

namespace nearlight::convnext::gpu {
namespace {

using namespace nearlight::cuda;

constexpr int kThreads = 256;
constexpr int kTokenLanes = kThreads / kNormTokens;

struct SharedStorage {
  float2 means[kNormTokens];
  float rstd[kNormTokens];
  float parameter_sums[2][Octet::kSize][kThreads];
};

template <class T>
__device__ T* token_row(const BackwardCall& call, int token) {
  return static_cast<T*>(call.scratch.grad_conv) +
         static_cast<std::int64_t>(token) * call.problem.shape.channels;
}

template <class T>
__device__ void compute_means(const BackwardCall& call, int first_token, int tokens, SharedStorage& shared) {
  const int channels = call.problem.shape.channels;
  const int row = thread_index() / kTokenLanes;
  const int token = first_token + min(row, tokens - 1);
  const float rstd = call.problem.rstd(token);
  float2 sums{};
#pragma unroll 4
  for (int c = thread_index() % kTokenLanes * Octet::kSize; c < channels; c += kTokenLanes * Octet::kSize) {
    add_token_sums(sums, load_octet(token_row<T>(call, token) + c),
                   load_any_operand<T>(call.scratch.normalized, token, c),
                   load_unaligned_octet(call.problem.parameters.norm_weight + c));
  }
  const float2 means{sum_over_lanes<1, kTokenLanes>(sums.x) / static_cast<float>(channels),
                     sum_over_lanes<1, kTokenLanes>(sums.y) / static_cast<float>(channels)};
  if (thread_index() % kTokenLanes == 0) {
    shared.means[row] = means;
    shared.rstd[row] = rstd;
  }
}

// Adds up the `teams` threads that share each of `octets` groups of channels.
__device__ void store_parameter_sums(const BackwardCall& call, const NormParameterSums& sums,
                                     int first_channel, int octets, int teams, SharedStorage& shared) {
#pragma unroll
  for (int i = 0; i < Octet::kSize; ++i) {
    shared.parameter_sums[0][i][thread_index()] = sums.weight[i];
    shared.parameter_sums[1][i][thread_index()] = sums.bias[i];
  }
  __syncthreads();
  if (thread_index() < octets) {
    NormParameterSums total;
    for (int team = 0; team < teams; ++team) {
#pragma unroll
      for (int i = 0; i < Octet::kSize; ++i) {
        total.weight[i] += shared.parameter_sums[0][i][team * octets + thread_index()];
        total.bias[i] += shared.parameter_sums[1][i][team * octets + thread_index()];
      }
    }
    const std::int64_t offset = static_cast<std::int64_t>(block_index()) * call.problem.shape.channels +
                                first_channel + thread_index() * Octet::kSize;
    store_octet(call.scratch.norm_weight.values + offset, total.weight);
    store_octet(call.scratch.norm_bias.values + offset, total.bias);
  }
  __syncthreads();
}

template <class T>
__global__ void __launch_bounds__(kThreads) norm_gradient(const __grid_constant__ BackwardCall call) {
  __shared__ SharedStorage shared;
  const Shape& shape = call.problem.shape;
  const int first_token = block_index() * kNormTokens;
  const int tokens = min(kNormTokens, shape.tokens() - first_token);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  compute_means<T>(call, first_token, tokens, shared);
  __syncthreads();

  for (int first_channel = 0; first_channel < shape.channels; first_channel += kThreads * Octet::kSize) {
    const int octets = min(kThreads, (shape.channels - first_channel) / Octet::kSize);
    const int teams = kThreads / octets;
    const int team = thread_index() / octets;
    const int c = first_channel + thread_index() % octets * Octet::kSize;
    const Octet weight = load_unaligned_octet(call.problem.parameters.norm_weight + c);
    NormParameterSums sums;
    for (int row = team < teams ? team : tokens; row < tokens; row += teams) {
      T* values = token_row<T>(call, first_token + row) + c;
      const Octet d = load_octet(values);
      const Octet normalized = load_any_operand<T>(call.scratch.normalized, first_token + row, c);
      sums.add(d, normalized);
      store_octet(values, norm_gradient_of(d, normalized, weight, shared.means[row], shared.rstd[row]));
    }
    store_parameter_sums(call, sums, first_channel, octets, teams, shared);
  }
}

}  // namespace

void launch_norm_gradient(const BackwardCall& call, StreamView stream) {
  with_element_type(call.problem.dtype, [&]<class T>(T) {
    launch<norm_gradient<T>>({.name = "norm_gradient",
                              .blocks = call.scratch.norm_weight.count,
                              .threads = kThreads,
                              .stream = stream},
                             call);
  });
}

}  // namespace nearlight::convnext::gpu
