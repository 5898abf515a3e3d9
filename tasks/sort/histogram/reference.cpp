#include "kit/call.hpp"

using namespace nearlight::kit;

static void count(Call& call) {
  const auto samples = call.input<std::uint8_t, 1>(0);
  const auto counts = call.output<Int32, 1>(0);
  for (Index value = 0; value < counts.size(); ++value) counts[value] = 0;
  for (Index n = 0; n < samples.size(); ++n) ++counts[samples[n]];
}

NEARLIGHT_ENTRY(count)
