// The depthwise layer's gradients for NHWC images:
//   dx[h, w] = dy[h, w] + Σ Wd[i, j] · du[h + 3 − i, w + 3 − j]
//   dWd[i, j] = Σ x[h, w] · du[h + 3 − i, w + 3 − j]
// One thread cannot hold both, so half of a block's warps compute dx, and the others their part of dWd and
// dbd.

#include "cuda/launch.cuh"
#include "cuda/ptx/grid_dependency.cuh"
#include "cuda/ptx/warpgroup.cuh"
#include "ops/convnext/portable/backward_steps.hpp"
#include "ops/convnext/portable/sliding.cuh"

namespace nearlight::convnext::gpu {
namespace {
namespace sliding_gradient_kernel {

using namespace nearlight::cuda;

constexpr int kThreads = kStripGradientWarps * kWarpSize;
constexpr int kWarpTaps = kStripChannels * kFilterTaps;

template <class T, class Residual>
struct Stage {
  StagedRow<T, kWindowWidth> grad_conv;
  StagedRow<Residual, kStripWidth> other;  // dy three rows above it, or x three below
};

template <class T, class Residual>
union WarpStorage {
  struct {
    Stage<T, Residual> ring[kRowsInFlight];
    float branch[kStripWidth + 1][kStripChannels];  // a finished row of dx, without dy
  } rows;
  float taps[kWarpTaps + kStripChannels];  // the filters at first, or their gradients and dbd at last
};

template <class T, class Residual>
using SharedStorage = WarpStorage<T, Residual>[kStripGradientWarps];

// What a warp takes.
struct Share {
  int first_channel;
  int first_strip;
  int step;
};

// A strip's rows of du, and those of another image that lie `Below` rows further down.
template <class T, class Residual, bool Masked, int Below>
struct StripImages {
  const BackwardCall& call;
  const Strips::Strip& strip;
  const void* other_image;
  RowPieces<T, kWindowWidth, Masked> grad_conv;
  RowPieces<Residual, kStripWidth, Masked> other;

  __device__ StripImages(const BackwardCall& call, const Strips::Strip& strip, int first_channel,
                         const Image& image)
      : call(call),
        strip(strip),
        other_image(image.data),
        grad_conv(call.problem.shape, strip.sample, strip.left - kFilterReach, first_channel),
        other(call.problem.shape, strip.sample, strip.left, first_channel) {}

  __device__ void operator()(Stage<T, Residual>& stage, int y) const {
    if (static_cast<unsigned>(y) <
        static_cast<unsigned>(strip.end_input_row(call.plan.sliding.strips.height)))
      grad_conv.start(stage.grad_conv, call.scratch.grad_conv, y);
    if (static_cast<unsigned>(y + Below - strip.top) < static_cast<unsigned>(strip.bottom - strip.top))
      other.start(stage.other, other_image, y + Below);
  }
};

// The branch passes through shared memory, so that a lane stores 16 bytes at a time.
template <class Residual, bool Masked>
__device__ void store_row(Residual* image, const RowPieces<Residual, kStripWidth, Masked>& pieces, int row,
                          const StagedRow<Residual, kStripWidth>& grad_y, const StripRow& values,
                          float (&branch)[kStripWidth + 1][kStripChannels]) {
  using Pieces = RowPieces<Residual, kStripWidth, Masked>;
#pragma unroll
  for (int s = 0; s < kStripWidth; ++s) branch[s][lane_channel()] = values[s];
  __syncwarp();
#pragma unroll
  for (int pass = 0; pass < Pieces::kPasses; ++pass) {
    const auto piece = pieces.at(row, pass);
    if (!piece.exists) continue;
    const int at = (pass * kWarpSize + lane_index()) * Pieces::kValues;
    const auto* shortcut = reinterpret_cast<const Residual*>(&grad_y) + at;
    const auto* own = reinterpret_cast<const float*>(&branch) + at;
    Residual* to = image + static_cast<std::size_t>(piece.index) * Pieces::kValues;
    if constexpr (kIsFloat<Residual>) {
      *reinterpret_cast<float4*>(to) =
          *reinterpret_cast<const float4*>(shortcut) + *reinterpret_cast<const float4*>(own);
    } else {
      Octet sums = load_octet(shortcut);
      const Octet more = load_octet(own);
#pragma unroll
      for (int i = 0; i < Octet::kSize; ++i) sums[i] += more[i];
      store_octet(to, sums);
    }
  }
}

template <bool Masked, class T, class Residual>
__device__ void input_gradient(const BackwardCall& call, const Share& share, WarpStorage<T, Residual>& own) {
  const BackwardProblem& problem = call.problem;
  const Shape& shape = problem.shape;
  Taps taps;
  load_taps(taps, own.taps, problem.parameters.dwconv_weight, share.first_channel, shape.channels);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const float gain = load_or_one(call.scratch.gain);
  Taps flipped;
#pragma unroll
  for (int i = 0; i < kFilterTaps; ++i)
    flipped[kFilterSize - 1 - i / kFilterSize][kFilterSize - 1 - i % kFilterSize] =
        gain * taps[i / kFilterSize][i % kFilterSize];

  const Strips& strips = call.plan.sliding.strips;
#pragma unroll 1
  for (int index = share.first_strip; index < strips.count(shape); index += share.step) {
    const Strips::Strip strip = strips.at(index);
    const StripImages<T, Residual, Masked, -kFilterReach> images(call, strip, share.first_channel,
                                                                 problem.grad_y);
    convolve_strip(
        strips.height, strip, flipped, 0.0F, RowStream(own.rows.ring, strip.first_input_row(), images),
        [](const auto& stage) -> const auto& { return stage.grad_conv; },
        [&](const auto& stage, int row, const StripRow& values) {
          store_row(static_cast<Residual*>(problem.grad_x.data), images.other, row, stage.other, values,
                    own.rows.branch);
        });
  }
}

// The seven rows of x that a row of du meets stay in their slots. The filter's rows move on by one slot at
// each step instead, through a multiply-add's destination: slot p belongs to row (p − turns) mod 7.
class FilterSums {
 public:
  __device__ void clear_inputs() {
#pragma unroll
    for (int i = 0; i < kFilterSize * kStripWidth; ++i) inputs_[i / kStripWidth][i % kStripWidth] = 0;
  }

  /// Keeps the row of x that this row of the filter meets in the next step.
  template <class Residual>
  __device__ void keep_input(int filter_row, const StagedRow<Residual, kStripWidth>& staged,
                             bool is_in_strip) {
    StripRow x = {};
    if (is_in_strip) staged.read(x);
    const auto keep = [&](StripRow& slot) {
#pragma unroll
      for (int s = 0; s < kStripWidth; ++s) slot[s] = x[s];
      // Or the branches would become 49 selections.
      ptx::pin(slot);
    };
    switch (turns_ + filter_row - (turns_ + filter_row < kFilterSize ? 0 : kFilterSize)) {
      case 0:
        return keep(inputs_[0]);
      case 1:
        return keep(inputs_[1]);
      case 2:
        return keep(inputs_[2]);
      case 3:
        return keep(inputs_[3]);
      case 4:
        return keep(inputs_[4]);
      case 5:
        return keep(inputs_[5]);
      default:
        return keep(inputs_[6]);
    }
  }

  __device__ void take(const Window& grad_conv) {
    constexpr int kLast = kFilterSize - 1;
    Taps moved;
#pragma unroll
    for (int i = 0; i < kFilterTaps; ++i)
      moved[(i / kFilterSize + 1) % kFilterSize][i % kFilterSize] = sums_[i / kFilterSize][i % kFilterSize];
    // In this order neighbouring multiply-adds share an operand, which spares the register file's ports.
#pragma unroll
    for (int w = 0; w < kWindowWidth; ++w) {
#pragma unroll
      for (int s = max(w - kLast, 0); s <= min(w, kLast); ++s) {
#pragma unroll
        for (int p = kLast; p >= 0; --p) {
          float& sum = moved[(p + 1) % kFilterSize][s + kLast - w];
          sum = fmaf(inputs_[p][s], grad_conv[w], sum);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kFilterTaps; ++i)
      sums_[i / kFilterSize][i % kFilterSize] = moved[i / kFilterSize][i % kFilterSize];
    turns_ = turns_ == kLast ? 0 : turns_ + 1;
  }

  __device__ void store(float* taps) const {
#pragma unroll
    for (int p = 0; p < kFilterSize; ++p) {
      float* row = taps + (p - turns_ + (p < turns_ ? kFilterSize : 0)) * kFilterSize;
#pragma unroll
      for (int j = 0; j < kFilterSize; ++j) row[j] = sums_[p][j];
    }
  }

 private:
  Taps sums_ = {};
  StripRow inputs_[kFilterSize];
  int turns_ = 0;
};

template <bool Masked, class T, class Residual>
__device__ void filter_gradient(const BackwardCall& call, const Share& share, WarpStorage<T, Residual>& own) {
  const Shape& shape = call.problem.shape;
  const Strips& strips = call.plan.sliding.strips;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  FilterSums sums;
  float bias = 0;
#pragma unroll 1
  for (int index = share.first_strip; index < strips.count(shape); index += share.step) {
    const Strips::Strip strip = strips.at(index);
    const RowStream rows(
        own.rows.ring, strip.top - kFilterReach,
        StripImages<T, Residual, Masked, kFilterReach>(call, strip, share.first_channel, call.problem.x));
    sums.clear_inputs();
#pragma unroll 1
    for (int y = strip.top - kFilterReach; y < strip.end_input_row(strips.height); ++y) {
      const Stage<T, Residual>& stage = rows.next(y);
      sums.keep_input(kFilterSize - 1 + min(y, 0), stage.other, y + kFilterReach < strip.bottom);
      if (y < 0) continue;
      Window window;
      stage.grad_conv.read(window);
      float row_sum = window[kFilterReach];
#pragma unroll
      for (int s = 1; s < kStripWidth; ++s) row_sum += window[s + kFilterReach];
      bias = fmaf(row_sum, y >= strip.top && y < strip.bottom ? 1.0F : 0.0F, bias);
      sums.take(window);
    }
  }
  __syncwarp();
  sums.store(own.taps + lane_channel() * kFilterTaps);
  own.taps[kWarpTaps + lane_channel()] = bias;
}

template <class T, class Residual>
__device__ void store_parts(const BackwardCall& call, int worker, int first_channel,
                            const SharedStorage<T, Residual>& warps) {
  const int channels = call.problem.shape.channels;
  const std::int64_t first = static_cast<std::int64_t>(worker) * channels + first_channel;
  const auto total = [&](int i) {
    return sum_terms<4>(0, SlidingGradient::warps_per_role(call.problem), 1,
                        [&](int warp) { return warps[warp].taps[i]; });
  };
  const int count = min(kStripChannels, channels - first_channel);
  __syncthreads();
#pragma unroll 1
  for (int i = thread_index(); i < count * kFilterTaps; i += kThreads)
    call.scratch.dwconv_weight.values[first * kFilterTaps + i] = total(i);
  if (thread_index() < count)
    call.scratch.dwconv_bias.values[first + thread_index()] = total(kWarpTaps + thread_index());
}

template <class T, class Residual, bool Masked>
__global__ void __launch_bounds__(kThreads, kResidentStripWarps / kStripGradientWarps)
    sliding_gradient(const __grid_constant__ BackwardCall call) {
  auto& warps = shared_storage<SharedStorage<T, Residual>>();
  const BackwardProblem& problem = call.problem;
  const int warp = uniform_warp_index();
  const int per_role = SlidingGradient::warps_per_role(problem);
  const int worker = block_index() / strip_warps(problem.shape);
  const Share share{block_index() % strip_warps(problem.shape) * kStripChannels,
                    worker * per_role + (warp & (per_role - 1)), call.plan.sliding.workers * per_role};
  if (problem.wants_filter() && warp < per_role) {
    filter_gradient<Masked>(call, share, warps[warp]);
  } else {
    input_gradient<Masked>(call, share, warps[warp]);
  }
  if (problem.wants_filter()) store_parts<T, Residual>(call, worker, share.first_channel, warps);
}

}  // namespace sliding_gradient_kernel
}  // namespace

void launch_sliding_gradient(const BackwardCall& call, StreamView stream) {
  using namespace sliding_gradient_kernel;
  const std::int64_t groups = strip_warps(call.problem.shape);
  with_strip_types(call.problem, [&]<class T, class Residual, class Masked>(T, Residual, Masked) {
    launch<sliding_gradient<T, Residual, Masked::value>>(
        {"sliding_gradient", stream, groups * call.plan.sliding.workers, kThreads,
         sizeof(SharedStorage<T, Residual>)},
        call);
  });
}

}  // namespace nearlight::convnext::gpu
