#include "kit/call.hpp"

using namespace nearlight::kit;

static void compact(Call& call) {
  const auto values = call.input<Int32, 1>(0);
  const auto keep = call.input<bool, 1>(1);
  const auto kept = call.output<Int32, 1>(0);
  Index count = 0;
  for (Index n = 0; n < values.size(); ++n) {
    if (keep[n]) kept[count++] = values[n];
  }
}

NEARLIGHT_ENTRY(compact)
