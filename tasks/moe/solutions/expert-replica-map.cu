// A block counts its choices in shared memory, and adds to each load once.
#include "kit/gpu/map.cuh"

using namespace nearlight::kit;

namespace {

constexpr int kThreads = 1024;
constexpr int kTurns = 4;
constexpr int kMostSlots = 4096;

void solve(Call& call) {
  const auto experts = call.input<int, 2>(0);
  const auto replicas = call.input<int, 2>(1);
  const auto replica_counts = call.input<int, 1>(2);
  const auto slots = call.output<int, 2>(0);
  const auto loads = call.output<int, 1>(1);
  const int choices = count_as_int(experts.size());
  const int total = extent(loads, 0);
  require(total <= kMostSlots, "this solution takes at most 4096 slots");
  for_blocks<kThreads>(
      call, nearlight::ceil_div(experts.size(), kThreads * kTurns), [=] __device__(int block, int thread) {
        __shared__ int counts[kMostSlots];
        const auto choice = [&](int turn) { return (((block * kTurns) + turn) * kThreads) + thread; };
        const auto chosen =
            pack_of<kTurns>([&](int turn) { return experts[min(choice(turn), choices - 1)]; });
        const auto copies = map([&](int expert) { return replica_counts[expert]; }, chosen);
        const auto sent =
            pack_of<kTurns>([&](int turn) { return replicas(chosen[turn], choice(turn) % copies[turn]); });
        for (int slot = thread; slot < total; slot += kThreads) counts[slot] = 0;
        __syncthreads();
#pragma unroll
        for (int turn = 0; turn < kTurns; ++turn) {
          if (choice(turn) >= choices) break;
          slots[choice(turn)] = sent[turn];
          atomicAdd(&counts[sent[turn]], 1);
        }
        __syncthreads();
        for (int slot = thread; slot < total; slot += kThreads) {
          if (counts[slot] > 0) atomicAdd(&loads[slot], counts[slot]);
        }
      });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
