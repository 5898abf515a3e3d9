// Threads race only to write the same level, which is not the frontier's.
#include "kit/gpu/segment.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto neighbours = call.input<int, 1>(1);
  const int level = int_input(call, 2);
  const auto distances = call.output<int, 1>(0);
  // Few nodes have any work, so each gets the fewest lanes.
  for_segments(call, call.input<int, 1>(0), 0, [=] __device__(Segment node) {
    if (distances[node.index] != level) return;
    constexpr int kAhead = 4;
    for (int first = node.begin + node.lanes.lane; first < node.end; first += kAhead * node.lanes.size) {
      const auto reached = pack_of<kAhead>(
          [&](int next) { return neighbours[min(first + (next * node.lanes.size), node.end - 1)]; });
      const auto known = map([&](int other) { return distances[other]; }, reached);
#pragma unroll
      for (int next = 0; next < kAhead; ++next) {
        if (known[next] == -1) distances[reached[next]] = level + 1;
      }
    }
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
