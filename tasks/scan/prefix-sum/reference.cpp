#include "kit/call.hpp"

using namespace nearlight::kit;

static void sum(Call& call) {
  const auto counts = call.input<Int32, 1>(0);
  const auto offsets = call.output<Int32, 1>(0);
  Int32 total = 0;
  for (Index n = 0; n < counts.size(); ++n) {
    offsets[n] = total;
    total += counts[n];
  }
}

NEARLIGHT_ENTRY(sum)
