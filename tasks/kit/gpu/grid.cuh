// Launches with shared memory and clusters, and what they need to know of the GPU.
#pragma once

#include "kit/launch.cuh"

namespace nearlight::kit {

inline int gpu_attribute(cudaDeviceAttr attribute) {
  int device = 0;
  int value = 0;
  require_success(cudaGetDevice(&device));
  require_success(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

inline int multiprocessors() { return gpu_attribute(cudaDevAttrMultiProcessorCount); }
inline int most_shared_bytes() { return gpu_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin); }

/// Hopper's and Blackwell's large GPUs take twice the portable size.
inline int largest_cluster() {
  const int generation = gpu_attribute(cudaDevAttrComputeCapabilityMajor);
  if (generation < 9 || CUDART_VERSION < 12010) return 1;  // as in ptx.cuh
  return generation <= 10 ? 16 : 8;
}

struct Grid {
  Index blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
};

template <typename... Parameters, typename... Arguments>
void launch_grid(const Call& call, Grid grid, void (*kernel)(Parameters...), Arguments... arguments) {
  if (call.only_sizes() || grid.blocks == 0) return;
  if (grid.shared_bytes > 32 * 1024) {
    require_success(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes));
  }
  if (grid.cluster > 8)
    require_success(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(count_as_int(grid.blocks)));
  config.blockDim = dim3(static_cast<unsigned>(grid.threads));
  config.dynamicSmemBytes = static_cast<std::size_t>(grid.shared_bytes);
  config.stream = cuda_stream(call);
  config.attrs = &cluster;
  config.numAttrs = grid.cluster > 1 ? 1 : 0;
  require_success(cudaLaunchKernelEx(&config, kernel, arguments...));
}

template <typename T, int Rank>
void fill_with_zeros(const Call& call, Array<T, Rank> array) {
  if (call.only_sizes()) return;
  const auto bytes = static_cast<std::size_t>(array.size()) * sizeof(T);
  require_success(cudaMemsetAsync(array.data, 0, bytes, cuda_stream(call)));
}

}  // namespace nearlight::kit
