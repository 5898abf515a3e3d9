#include "kit/scan.hpp"

using namespace nearlight::kit;

static void sum(Call& call) {
  const auto counts = call.input<Int32, 1>(0);
  const auto offsets = call.output<Int32, 1>(0);
  for_each(call, counts.shape, NEARLIGHT_LAMBDA(Index n) { offsets[n] = counts[n]; });
  sum_earlier(call, offsets);
}

NEARLIGHT_EXPORT_LOOPS(sum)
