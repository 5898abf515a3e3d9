#include "kit/loops.hpp"

using namespace nearlight::kit;

static void pack(Call& call) {
  float* next = call.output<float, 1>(0).data;
  for (int number = 0; number < call.input_count() && !call.only_sizes(); ++number) {
    const auto gradient = call.flat_input<float>(number);
    for_each(call, gradient.shape, NEARLIGHT_LAMBDA(Index at) { next[at] = gradient[at]; });
    next += gradient.size();
  }
}

NEARLIGHT_EXPORT_LOOPS(pack)
