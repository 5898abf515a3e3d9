#include "kit/loops.hpp"

using namespace nearlight::kit;

static void copy_pages(Call& call) {
  const auto sources = call.input<Int32, 1>(0);
  const auto targets = call.input<Int32, 1>(1);
  const auto cache = call.output<Bfloat16, 6>(0);
  Shape<6> copied = cache.shape;
  copied.extents[2] = sources.size();
  for_each(
      call, copied, NEARLIGHT_LAMBDA(Index l, Index c, Index n, Index s, Index h, Index d) {
        cache(l, c, targets[n], s, h, d) = cache(l, c, sources[n], s, h, d);
      });
}

NEARLIGHT_EXPORT_LOOPS(copy_pages)
