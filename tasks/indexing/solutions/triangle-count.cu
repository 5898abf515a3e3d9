// A lane merges the two sorted lists of an edge's ends.
#include "kit/gpu/segment.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto offsets = call.input<int, 1>(0);
  const auto neighbours = call.input<int, 1>(1);
  const auto counts = call.output<int, 1>(0);
  for_segments(call, offsets, 2 * neighbours.size(), [=] __device__(Segment node) {
    node.each([&](int edge) {
      const int other = neighbours[edge];
      const int end = offsets[other + 1];
      int count = 0;
      for (int own = node.begin, theirs = offsets[other]; own < node.end && theirs < end;) {
        const int gap = neighbours[own] - neighbours[theirs];
        count += gap == 0 ? 1 : 0;
        own += gap <= 0 ? 1 : 0;
        theirs += gap >= 0 ? 1 : 0;
      }
      counts[edge] = count;
    });
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
