// A block takes one row of the weight.
#include "cuda/element.cuh"
#include "cuda/launch.cuh"
#include "cuda/reduce.cuh"
#include "ops/channel_norm/fold.hpp"

namespace nearlight::channel_norm::gpu {
namespace {
namespace fold_kernel {

constexpr int kThreads = 256;

struct Numbers {
  __device__ static float load(const Strided& from, std::int64_t at) {
    float value = 0;
    cuda::with_element_type(from.dtype, [&]<class T>(T) { value = static_cast<const T*>(from.data)[at]; });
    return value;
  }

  __device__ static void store(const Strided& to, std::int64_t at, float value) {
    cuda::with_element_type(to.dtype,
                            [&]<class T>(T) { static_cast<T*>(to.data)[at] = static_cast<T>(value); });
  }
};

__global__ void __launch_bounds__(kThreads) fold_weight(const __grid_constant__ Fold problem) {
  const int row = cuda::block_index();
  const float shifted =
      cuda::sum_over_block<kThreads>(problem.write_row<Numbers>(row, cuda::thread_index(), kThreads));
  if (cuda::thread_index() == 0) problem.write_bias<Numbers>(row, shifted);
}

}  // namespace fold_kernel
}  // namespace

void run(const Fold& problem, StreamView stream) {
  cuda::launch<fold_kernel::fold_weight>(
      {"channel_norm::fold", stream, problem.outputs, fold_kernel::kThreads, 0, cuda::Start::after_previous},
      problem);
}

}  // namespace nearlight::channel_norm::gpu
