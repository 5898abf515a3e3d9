#include "kit/call.hpp"

using namespace nearlight::kit;

static void encode(Call& call) {
  const auto keys = call.input<Int32, 1>(0);
  const auto values = call.output<Int32, 1>(0);
  const auto lengths = call.output<Int32, 1>(1);
  Index run = -1;
  for (Index n = 0; n < keys.size(); ++n) {
    if (n == 0 || keys[n] != keys[n - 1]) {
      ++run;
      values[run] = keys[n];
      lengths[run] = 0;
    }
    ++lengths[run];
  }
}

NEARLIGHT_ENTRY(encode)
