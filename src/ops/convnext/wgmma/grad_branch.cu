// G = sample_scale · dy in the branch's dtype, parts of db2, and each sample's largest |G|. It needs nothing
// of `prepare` before its end, so the two run side by side.

#include "ops/convnext/portable/sweep.cuh"
#include "ops/convnext/wgmma/common.cuh"

namespace nearlight::convnext::wgmma {
namespace {
namespace grad_branch_kernel {

using gpu::Sweep;

// `prepare` has already made G of an NCHW image.
__host__ __device__ bool is_converted(const BackwardProblem& problem) {
  return problem.grad_y.layout == Layout::nchw;
}

template <class T, class Source>
__global__ void __launch_bounds__(Sweep::kThreads, 4) grad_branch(const __grid_constant__ BackwardCall call) {
  __shared__ unsigned peaks[Sweep::kThreads / kWarpSize];
  const BackwardProblem& problem = call.problem;
  const Sweep sweep(over_channels(problem.shape), call.branch_slices, gpu::Direction::backwards);
  T* result = reinterpret_cast<T*>(call.scratch.grad_branch.data);
  const void* source = is_converted(problem) ? result : problem.grad_y.data;
  const float scale = is_converted(problem) ? 1.0F : problem.sample_scale(sweep.sample());
  if (is_converted(problem)) ptx::wait_for_previous_kernel();

  Octet sums{};
  unsigned peak = 0;  // the bits of magnitudes order them, with NaN last
  sweep.run<16 / sizeof(Source)>(
      [&](std::int64_t offset) { return PackedOctet<Source>::load(source, offset); },
      [&](const PackedOctet<Source>& packed, std::int64_t offset) {
        Octet values = packed.unpacked();
#pragma unroll
        for (int i = 0; i < Octet::kSize; ++i) {
          values[i] *= scale;
          sums[i] += values[i];
          peak = max(peak, __float_as_uint(fabsf(values[i])));
        }
        if (source != result) store_octet(result + offset, values);
      });
  peak = __reduce_max_sync(0xffffffffU, peak);
  if (lane_index() == 0) peaks[warp_index()] = peak;
  sweep.store_sums(sums, call.scratch.project_bias.values);  // it holds a barrier

  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (thread_index() != 0 || call.scratch.sample_peaks == nullptr) return;
  for (const unsigned each : peaks) peak = max(peak, each);
  // As it is stored, where float16 may overflow.
  const auto rounded = static_cast<float>(static_cast<T>(__uint_as_float(peak)));
  atomicMax(call.scratch.sample_peaks + sweep.sample(), __float_as_uint(rounded));
}

}  // namespace grad_branch_kernel
}  // namespace

void launch_grad_branch(const BackwardCall& call, StreamView stream) {
  using namespace grad_branch_kernel;
  const BackwardProblem& problem = call.problem;
  const Launch how = Sweep::launch("grad_branch", over_channels(problem.shape), call.branch_slices, stream);
  with_half(problem.dtype, [&]<class T>(T) {
    if (problem.grad_y.dtype == DType::f32 && !is_converted(problem)) {
      launch<grad_branch<T, float>>(how, call);
    } else {
      launch<grad_branch<T, T>>(how, call);
    }
  });
}

}  // namespace nearlight::convnext::wgmma
