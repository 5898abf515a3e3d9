#include "kit/fill.hpp"
#include "kit/launch.cuh"

namespace nearlight::kit {
namespace {

constexpr int kThreads = 256;
constexpr int kPerBlock = 16 * kThreads;

__global__ void __launch_bounds__(kThreads) fill_kernel(Fill fill) {
  const Index first = Index{blockIdx.x} * kPerBlock;
  for (Index at = first + threadIdx.x; at < first + kPerBlock && at < fill.count; at += kThreads) fill(at);
}

}  // namespace

void fill_on_gpu(const Fill& fill, void* stream) {
  const auto blocks = static_cast<unsigned>(ceil_div(fill.count, kPerBlock));
  fill_kernel<<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(fill);
  require_success(cudaGetLastError());
}

}  // namespace nearlight::kit
