#include <fmt/format.h>

#include "runtime/cuda_status.hpp"
#include "runtime/gpu.hpp"

namespace nearlight::gpu {
namespace {

cudaStream_t native(StreamView stream) { return static_cast<cudaStream_t>(stream.handle); }

std::string explain(cudaError_t status) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return "no NVIDIA driver is installed";
  if (status == cudaErrorInsufficientDriver) {
    return fmt::format("the NVIDIA driver serves CUDA {}.{}, but this build needs CUDA {}", driver / 1000,
                       driver % 1000 / 10, CUDART_VERSION / 1000);
  }
  return cudaGetErrorString(status);
}

}  // namespace

const bool kBuilt = true;

Inventory take_inventory() {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    cudaGetLastError();
    return {.why_none = explain(status)};
  }
  Inventory inventory{.why_none = "CUDA sees no GPU"};
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp found{};
    check_cuda(cudaGetDeviceProperties(&found, index), "reading the GPU's properties");
    inventory.devices.push_back({.kind = DeviceKind::cuda,
                                 .name = found.name,
                                 .compute_capability = 10 * found.major + found.minor,
                                 .multiprocessors = found.multiProcessorCount,
                                 .shared_bytes_per_block = found.sharedMemPerBlockOptin,
                                 .shared_bytes_per_multiprocessor = found.sharedMemPerMultiprocessor,
                                 .last_level_cache_bytes = static_cast<std::size_t>(found.l2CacheSize),
                                 .memory_bytes = found.totalGlobalMem});
  }
  return inventory;
}

int current_device() {
  int index = 0;
  check_cuda(cudaGetDevice(&index), "asking for the current GPU");
  return index;
}

// A failure here is sticky, and the next checked call reports it.
void set_device(int index) noexcept { cudaSetDevice(index); }

void synchronize_device() { check_cuda(cudaDeviceSynchronize(), "waiting for the GPU"); }

void* create_stream() {
  cudaStream_t stream = nullptr;
  check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return stream;
}

void destroy_stream(void* stream) noexcept { cudaStreamDestroy(native({stream})); }

void synchronize_stream(StreamView stream) {
  check_cuda(cudaStreamSynchronize(native(stream)), "waiting for a stream");
}

void* allocate(std::size_t bytes) {
  void* memory = nullptr;
  if (const cudaError_t status = cudaMalloc(&memory, bytes); status != cudaSuccess) {
    check_cuda(status, fmt::format("allocating {} bytes on the GPU", bytes).c_str());
  }
  return memory;
}

void release(void* memory) noexcept { cudaFree(memory); }

void copy(void* to, const void* from, std::size_t bytes, StreamView stream) {
  check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, native(stream)), "copying memory");
}

void fill(void* to, std::uint8_t value, std::size_t bytes, StreamView stream) {
  check_cuda(cudaMemsetAsync(to, value, bytes, native(stream)), "filling memory");
}

}  // namespace nearlight::gpu
