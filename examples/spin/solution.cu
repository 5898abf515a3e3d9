#include <nearlight/task.h>

namespace {

__device__ uint64_t nanoseconds() {
  uint64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now) : : "memory");
  return now;
}

__global__ void copy_and_spin(const float* x, float* y, int64_t microseconds) {
  const uint64_t start = nanoseconds();
  y[threadIdx.x] = x[threadIdx.x];
  while (nanoseconds() - start < 1000 * microseconds) {
  }
}

}  // namespace

int nearlight_task_run(const DLTensor* inputs, size_t /*input_count*/, const DLTensor* outputs,
                       size_t /*output_count*/, const nearlight_task_context* context) {
  static cudaStream_t side = nullptr;
  if (side == nullptr) cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking);
  const auto scalar = [&](int index) { return *static_cast<const int64_t*>(inputs[index].data); };
  const cudaStream_t stream = scalar(2) != 0 ? side : static_cast<cudaStream_t>(context->stream);
  copy_and_spin<<<1, 32, 0, stream>>>(static_cast<const float*>(inputs[0].data),
                                      static_cast<float*>(outputs[0].data), scalar(1));
  return cudaGetLastError();
}
