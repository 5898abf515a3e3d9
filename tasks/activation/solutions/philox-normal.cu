#include "kit/gpu/map.cuh"
#include "kit/gpu/philox.cuh"

using namespace nearlight::kit;

namespace {

constexpr int kTurns = 4;

void solve(Call& call) {
  const auto seed = call.input<Index, 1>(0);
  const auto offset = call.input<Index, 1>(1);
  const auto deviation = call.input<float, 1>(2);
  const auto noise = call.output<float, 1>(0);
  const Index counters = noise.size() / 4;
  for_blocks(
      call, nearlight::ceil_div(counters, kTurns * kBlockThreads), [=] __device__(int block, int thread) {
        const Index key = seed[0];
        const Index start = offset[0];
        // The angles are half a turn less, where the quick sine is most exact.
        const float scale = -deviation[0];
#pragma unroll
        for (int turn = 0; turn < kTurns; ++turn) {
          const Index counter = (((Index{block} * kTurns) + turn) * kBlockThreads) + thread;
          const auto uniforms = map([](unsigned word) { return static_cast<float>(word >> 8U) * 0x1p-24F; },
                                    philox(key, start + counter));
          const auto values = pack_of<4>([&](int at) {
            const float angle = (uniforms[at | 1] - 0.5F) * (2 * kPi);
            return scale * ptx::root(2 * negative_log(1 - uniforms[at & 2])) *
                   (at % 2 == 0 ? __cosf(angle) : __sinf(angle));
          });
          if (counter < counters) store(&noise[counter * 4], values);
        }
      });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
