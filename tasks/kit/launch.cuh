// Starting GPU work on a call's stream. Neither function does anything where the call only sizes.
#pragma once

#include "kit/call.hpp"

namespace nearlight::kit {

inline constexpr int kLanes = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;

inline void require_success(cudaError_t status) {
  if (status != cudaSuccess) throw Failure(cudaGetErrorString(status));
}

inline cudaStream_t cuda_stream(const Call& call) { return static_cast<cudaStream_t>(call.context().stream); }

template <typename... Parameters, typename... Arguments>
void launch(const Call& call, void (*kernel)(Parameters...), Index blocks, int threads,
            Arguments... arguments) {
  if (call.only_sizes() || blocks == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(static_cast<unsigned>(threads));
  config.stream = cuda_stream(call);
  require_success(cudaLaunchKernelEx(&config, kernel, arguments...));
}

/// For CUB's convention: `algorithm(scratch, bytes)` sets `bytes` if `scratch` is null, and else runs.
template <typename Algorithm>
void run_algorithm(Call& call, Algorithm algorithm) {
  std::size_t bytes = 0;
  require_success(algorithm(nullptr, bytes));
  void* const scratch = call.scratch<char>(static_cast<Index>(bytes) + 1).data;
  if (!call.only_sizes()) require_success(algorithm(scratch, bytes));
}

/// For code that counts in 32 bits, which is faster.
inline int count_as_int(Index count) {
  if (count > INT32_MAX) throw Failure("this solution takes fewer than 2^31 elements");
  return static_cast<int>(count);
}

}  // namespace nearlight::kit
