#include "kit/loops.hpp"

using namespace nearlight::kit;

static void combine(Call& call) {
  const auto results = call.input<Bfloat16, 2>(0);
  const auto places = call.input<Int32, 2>(1);
  const auto weights = call.input<float, 2>(2);
  const auto combined = call.output<Bfloat16, 2>(0);
  for_each(
      call, combined.shape, NEARLIGHT_LAMBDA(Index t, Index d) {
        float sum = 0;
        for (Index k = 0; k < places.shape[1]; ++k) sum += weights(t, k) * results(places(t, k), d);
        combined(t, d) = sum;
      });
}

NEARLIGHT_EXPORT_LOOPS(combine)
