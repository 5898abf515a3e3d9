#include "kit/loops.hpp"

using namespace nearlight::kit;

static void cut(Call& call) {
  const auto images = call.input<float, 6>(0);
  const auto patches = call.output<float, 6>(0);
  for_each(
      call, patches.shape, NEARLIGHT_LAMBDA(Index b, Index h, Index w, Index c, Index p, Index q) {
        patches(b, h, w, c, p, q) = images(b, c, h, p, w, q);
      });
}

NEARLIGHT_EXPORT_LOOPS(cut)
