#include "kit/loops.hpp"

using namespace nearlight::kit;

static void append(Call& call) {
  const auto fresh = call.input<Bfloat16, 4>(0);
  const auto slots = call.input<Int32, 1>(1);
  const auto cache = call.output<Bfloat16, 5>(0);
  const Index page = cache.shape[2];
  for_each(
      call, fresh.shape, NEARLIGHT_LAMBDA(Index t, Index c, Index h, Index d) {
        cache(c, slots[t] / page, slots[t] % page, h, d) = fresh(t, c, h, d);
      });
}

NEARLIGHT_EXPORT_LOOPS(append)
