// u = depthwise7x7(x) + bd, then x̂ = (u − mean_c u)·r, for NHWC images.
//
// A block's warps slide down the same strip, and normalise every seven finished rows from shared memory.
// Where a block cannot hold all channels, or the norm is another, it writes u in x̂'s place for `token_norm`.

#include "cuda/launch.cuh"
#include "cuda/ptx/grid_dependency.cuh"
#include "ops/convnext/portable/forward_steps.hpp"
#include "ops/convnext/portable/sliding.cuh"
#include "ops/convnext/portable/token_moments.cuh"

namespace nearlight::convnext::gpu {
namespace {
namespace sliding_norm_kernels {

using namespace nearlight::cuda;

constexpr int kKeptRows = kFilterSize;  // so that the filters fit there first

template <class Residual>
struct WarpStorage {
  StagedRow<Residual, kWindowWidth> ring[kRowsInFlight];
  float kept[SlidingNorm::kKeptFloats];  // [row][column][channel]
};

// The lanes of a token take its octets in turn, so a lane's lie in the same place of every warp's or every
// other warp's rows.
template <class Residual>
class KeptToken {
 public:
  __device__ KeptToken(const WarpStorage<Residual>* warps, int pixel, int lanes, int channels)
      : kept_(&warps[0].kept[pixel * SlidingNorm::kKeptPixelFloats]), lanes_(lanes), channels_(channels) {}

  [[nodiscard]] __device__ Octet first_octet() const { return load_octet(kept_); }

  /// Calls use(values, channel).
  template <class Use>
  __device__ void for_each_octet(const Use& use) const {
    constexpr int kWarpFloats = sizeof(WarpStorage<Residual>) / sizeof(float);
    const int first = (thread_index() & (lanes_ - 1)) * Octet::kSize;
    const int step = lanes_ * Octet::kSize;
    const float* from = kept_ + first / kStripChannels * kWarpFloats + first % kStripChannels;
#pragma unroll 2
    for (int c = first; c < channels_; c += step, from += step / kStripChannels * kWarpFloats)
      use(load_octet(from), c);
  }

 private:
  const float* kept_;
  int lanes_;
  int channels_;
};

// Every thread of the block calls it.
template <class T, bool Masked, class Residual>
__device__ void store_kept_rows(const ForwardCall& call, const WarpStorage<Residual>* warps,
                                const Strips::Strip& strip, int top, int rows, int first_channel) {
  const Shape& shape = call.problem.shape;
  const int width = Masked ? shape.filter.mask.width : shape.width;
  const int first_pixel = (strip.sample * call.plan.sliding.strips.height + top) * width + strip.left;
  const int columns = width - strip.left;
  const SlidingNorm& plan = call.plan.sliding;
  const int channels = min(plan.warps * kStripChannels, shape.channels - first_channel);
  const int lane_bits = plan.warps > 8 ? 3 : 2;
  __syncthreads();
#pragma unroll 1
  for (int first = uniform_warp_index() * kWarpSize >> lane_bits; first < rows * kStripWidth;
       first += static_cast<int>(blockDim.x) >> lane_bits) {
    const unsigned pixel = min(first + (lane_index() >> lane_bits), rows * kStripWidth);
    bool exists = pixel < rows * kStripWidth && pixel % kStripWidth < columns;
    int token = first_pixel + static_cast<int>(pixel / kStripWidth * width + pixel % kStripWidth);
    if constexpr (Masked) {
      const unsigned in_sample = exists ? __ldg(shape.filter.mask.values + token) : ~0U;
      exists = in_sample < static_cast<unsigned>(shape.sample_tokens());
      token = strip.sample * shape.sample_tokens() + (exists ? static_cast<int>(in_sample) : 0);
    }
    const KeptToken kept(warps, exists ? pixel : 0, 1 << lane_bits, exists ? channels : 0);
    T* to = static_cast<T*>(call.scratch.normalized) + static_cast<std::int64_t>(token) * shape.channels +
            first_channel;
    if (!plan.normalises(call.problem)) {
      kept.for_each_octet([&](const Octet& u, int channel) { store_octet(to + channel, u); });
      continue;
    }
    TokenMoments moments(kept.first_octet());
    kept.for_each_octet([&](const Octet& u, int /*channel*/) { moments.add(u); });
    moments.join(1 << lane_bits, channels);
    const float rstd = rsqrtf(moments.variance() + call.problem.norm_eps);
    if (exists && lane_index() % (1 << lane_bits) == 0) call.scratch.rstd[token] = rstd;
    kept.for_each_octet([&](Octet u, int channel) {
#pragma unroll
      for (float& value : u.values)
        value = kIsFloat<T> ? moments.centred(value) * rstd : fmaf(value, rstd, -moments.mean() * rstd);
      store_octet(to + channel, u);
    });
  }
  __syncthreads();
}

template <class T, class Residual, bool Masked>
__global__ void __launch_bounds__(kResidentStripWarps* kWarpSize, 1)
    sliding_norm(const __grid_constant__ ForwardCall call) {
  ptx::let_next_kernel_start();
  const ForwardProblem& problem = call.problem;
  const Shape& shape = problem.shape;
  const SlidingNorm& plan = call.plan.sliding;
  WarpStorage<Residual>* warps = &shared_storage<WarpStorage<Residual>>();
  WarpStorage<Residual>& own = warps[uniform_warp_index()];
  const int block_channel = block_index() % plan.blocks_per_strip(shape) * plan.warps * kStripChannels;
  const int first_channel = block_channel + uniform_warp_index() * kStripChannels;
  const float bias = problem.parameters.dwconv_bias[min(first_channel + lane_channel(), shape.channels - 1)];
  Taps taps;
  load_taps(taps, own.kept, problem.parameters.dwconv_weight, first_channel, shape.channels);

#pragma unroll 1
  for (int index = block_index() / plan.blocks_per_strip(shape); index < plan.strips.count(shape);
       index += plan.workers) {
    const Strips::Strip strip = plan.strips.at(index);
    const RowPieces<Residual, kWindowWidth, Masked> x(shape, strip.sample, strip.left - kFilterReach,
                                                      first_channel);
    const RowStream rows(own.ring, strip.first_input_row(), [&](auto& stage, int y) {
      if (y < strip.end_input_row(plan.strips.height)) x.start(stage, problem.x.data, y);
    });
    int kept_rows = 0;
    convolve_strip(
        plan.strips.height, strip, taps, bias, rows, [](const auto& stage) -> const auto& { return stage; },
        [&](const auto& /*stage*/, int row, const StripRow& u) {
          float* to = own.kept + kept_rows * kStripWidth * SlidingNorm::kKeptPixelFloats + lane_channel();
#pragma unroll
          for (int s = 0; s < kStripWidth; ++s) to[s * SlidingNorm::kKeptPixelFloats] = u[s];
          if (++kept_rows < kKeptRows && row + 1 < strip.bottom) return;
          store_kept_rows<T, Masked>(call, warps, strip, row + 1 - kept_rows, kept_rows, block_channel);
          kept_rows = 0;
        });
  }
  ptx::wait_for_previous_kernel();
}

}  // namespace sliding_norm_kernels
}  // namespace

void launch_sliding_norm(const ForwardCall& call, StreamView stream) {
  using namespace sliding_norm_kernels;
  const Shape& shape = call.problem.shape;
  const SlidingNorm& plan = call.plan.sliding;
  const std::int64_t blocks_per_strip = plan.blocks_per_strip(shape);
  with_strip_types(call.problem, [&]<class T, class Residual, class Masked>(T, Residual, Masked) {
    launch<sliding_norm<T, Residual, Masked::value>>(
        {"sliding_norm", stream, blocks_per_strip * plan.workers, plan.warps * kWarpSize, plan.shared_bytes,
         Start::early, plan.most_shared_bytes},
        call);
  });
}

}  // namespace nearlight::convnext::gpu
