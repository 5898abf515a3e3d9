// The hidden role's threads. Their products' rows are hidden channels, so that A and dZ arise in registers as
// the left operands of the sums over tokens. A thread's rows g and g + 8 stand for two neighbouring hidden
// channels, which it loads as one.
#pragma once

#include "ops/convnext/hopper/response.cuh"
#include "ops/convnext/hopper/slabs.cuh"
#include "ops/convnext/hopper/worker.cuh"
#include "ops/convnext/portable/gelu.cuh"

namespace nearlight::convnext::hopper {

/// Tensor cores truncate as they add, so after this many tiles a sum moves to ordinary float32.
template <Precision Mode>
inline constexpr int kRunTiles = Mode == Precision::fast ? 64 : 8;

/// Sets each of a thread's 32 values to change(value, GELU of the slab's, index % 8), or to zero in the steps
/// of 16 tokens that lie beyond the sample. Z is loaded a step ahead, since products starve loads. The values
/// move through the same registers: a long `change`, unrolled, takes longer to fetch than to run.
template <bool Unrolled, class Change>
__device__ void combine_with_gelu(float (&values)[32], const Slab& slab, int tokens, Gelu form,
                                  const Change& change) {
  constexpr int kSteps = kTileTokens / kStepDepth;
  Octet next = Slabs::read(slab, 0);
  gpu::with_gelu(form, [&](auto known) {
    constexpr int kUnrolledSteps = Unrolled ? kSteps : 1;
#pragma unroll kUnrolledSteps
    for (int step = 0; step < kSteps; ++step) {
      Octet changed = next;
      if (!Unrolled || step + 1 < kSteps) next = Slabs::read(slab, (step + 1) % kSteps);
      if (step * kStepDepth < tokens) {
#pragma unroll
        for (int i = 0; i < Octet::kSize; ++i)
          changed[i] = change(values[i], gpu::precise_gelu<known()>(changed[i]), i);
      }
#pragma unroll
      for (int i = 0; i < 32; ++i) values[i] = i < 24 ? values[i + Octet::kSize] : changed[i % Octet::kSize];
    }
  });
}

/// What both passes keep in registers.
struct HiddenThread {
  const Worker& worker;
  Slabs slabs;
  std::uint32_t project_weight[2][4][4];  // the high parts of W2ᵀ, by half of c and by step
  float sums[64];
  Response response;
  unsigned feed_phases = 0;  // a bit each

  /// The arrays stay unset until they are needed, since zeros would take up their registers.
  __device__ HiddenThread(const Worker& place, const Slabs& its_slabs) : worker(place), slabs(its_slabs) {}

  __device__ static int index() { return ptx::fresh_thread_index() % kHiddenThreads; }
  __device__ static int channel() { return Worker::slice() * kSliceHidden + index() / 4 * 2; }

  __device__ void load_response(int sample) {
    response = Response::load(worker.call.problem, sample, channel(), [] {});
  }

  __device__ void wait_for_feed(int feed) {
    Worker::wait(worker.signals.feed_full[feed], static_cast<int>(feed_phases >> feed));
    feed_phases ^= 1U << feed;
  }

  /// Moves a run's sums to the worker's part of a weight's gradient.
  __device__ void deposit(float* parts, bool adds) const {
    deposit_sums(weight_part(parts, Worker::index(), channel(), 0), sums, adds);
  }

  __device__ void scale_sums(float first_row, float second_row) {
#pragma unroll
    for (int i = 0; i < 64; ++i) sums[i] *= i / 2 % 2 == 0 ? first_row : second_row;
  }
};

}  // namespace nearlight::convnext::hopper
