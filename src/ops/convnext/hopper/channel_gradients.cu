// A block takes one channel of every sample, so that it completes that channel's depthwise gradients alone.
// Half of its warps first add up the parts of the other gradients, and join the strips some rounds later.

#include "cuda/launch.cuh"
#include "cuda/ptx/grid_dependency.cuh"
#include "ops/convnext/hopper/strips.cuh"
#include "ops/convnext/hopper/sums.cuh"

namespace nearlight::convnext::hopper {
namespace {
namespace channel_gradients_kernel {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kAmongWeightSum = 1;  // a barrier
constexpr int kFirstWeightThread = kThreads - WeightSum::kThreads;
constexpr int kFirstWeightWarp = kFirstWeightThread / kWarpSize;
constexpr int kHeadStart = 2 * kFirstWeightWarp;  // the warps' turns that pass while the weights are added up

constexpr std::size_t shared_bytes_for(int pitch) { return sizeof(float) * kWarps * strip_floats(pitch); }

__device__ float sum_portable_depthwise(const Call& call, int index) {
  const bool is_tap = index < kFilterTaps;
  const float* first = is_tap ? call.scratch.dwconv_weight.values + block_index() * kFilterTaps + index
                              : call.scratch.dwconv_bias.values + block_index();
  const int size = is_tap ? kChannels * kFilterTaps : kChannels;
  return sum_terms<16>(0, call.plan.depthwise_workers, 1,
                       [&](int part) { return __ldcg(first + part * size); });
}

template <bool Padded>
__global__ void __launch_bounds__(kThreads, 1) channel_gradients(const __grid_constant__ Call call) {
  extern __shared__ __align__(16) std::byte strip_shared[];
  auto* warps_memory = reinterpret_cast<float*>(strip_shared);
  // The shuffle shows the compiler that a warp's lanes agree, so its addresses leave the threads' registers.
  const int warp = __shfl_sync(0xffffffffU, warp_index(), 0);
  const int warp_floats = strip_floats(call.plan.pitch);
  const StripWarp<Padded> strips(call, block_index(), warps_memory + warp * warp_floats);
  const int turns = ceil_div(call.plan.strip_pixels, kWarpPixels);
  const int busy_warps = max(min(turns, kFirstWeightWarp), min(turns - kHeadStart, kWarps));
  const bool has_strips = warp < busy_warps;
  const int first = (warp + (warp < kFirstWeightWarp ? 0 : kHeadStart)) * kWarpPixels;

  if (has_strips) strips.start_filter();
  if (warp >= kFirstWeightWarp) {
    __shared__ WeightSum::WarpSums warp_sums;
    const WeightSum weight_sum(call, thread_index() - kFirstWeightThread);
    ptx::wait_for_previous_kernel();
    weight_sum.run(warp_sums, kAmongWeightSum);
  }
  if (has_strips) strips.start_images(first);
  ptx::wait_for_previous_kernel();
  if (has_strips) strips.start_grad_conv(first);

  __shared__ float lost_bias;
  if (warp == kFirstWeightWarp - 1) {
    sum_biases(call);
  } else if (warp == kFirstWeightWarp - 2) {
    sum_grn_weight(call);
    const float lost = call.problem.precision == Precision::fast ? dwconv_bias_lost_to_rounding(call) : 0;
    if (lane_index() == 0) lost_bias = lost;
  }
  if (!Padded && !call.plan.has_strips()) {
    __syncthreads();
    if (thread_index() < kDepthwiseSums)
      store_depthwise_sum(call, thread_index(), sum_portable_depthwise(call, thread_index()), lost_bias);
    return;
  }
  const auto after = [](int pixel) {
    return pixel + (pixel < kHeadStart * kWarpPixels ? kFirstWeightWarp : kWarps) * kWarpPixels;
  };
  if (has_strips) strips.run(first, after);
  __syncthreads();
  if (thread_index() < kDepthwiseSums) {
    const float sum = sum_terms<2>(0, busy_warps, 1, [&](int other) {
      return StripWarp<Padded>::sum_of(warps_memory + other * warp_floats, thread_index());
    });
    store_depthwise_sum(call, thread_index(), sum, lost_bias);
  }
}

}  // namespace channel_gradients_kernel
}  // namespace

void launch_channel_gradients(const Call& call, StreamView stream) {
  using namespace channel_gradients_kernel;
  const Plan& plan = call.plan;
  const Launch how{"channel_gradients",
                   stream,
                   kChannels,
                   kThreads,
                   plan.has_strips() ? shared_bytes_for(plan.pitch) : 0,
                   Start::early,
                   shared_bytes_for(kWidestStripImage)};
  if (plan.pitch > call.problem.shape.width) {
    launch<channel_gradients<true>>(how, call);
  } else {
    launch<channel_gradients<false>>(how, call);
  }
}

}  // namespace nearlight::convnext::hopper
