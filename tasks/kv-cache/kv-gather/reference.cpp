#include "kit/loops.hpp"

using namespace nearlight::kit;

static void gather(Call& call) {
  const auto cache = call.input<Bfloat16, 5>(0);
  const auto pages = call.input<Int32, 2>(1);
  const auto dense = call.output<Bfloat16, 5>(0);
  const Index page = cache.shape[2];
  for_each(
      call, dense.shape, NEARLIGHT_LAMBDA(Index c, Index b, Index s, Index h, Index d) {
        dense(c, b, s, h, d) = cache(c, pages(b, s / page), s % page, h, d);
      });
}

NEARLIGHT_EXPORT_LOOPS(gather)
