#include "kit/loops.hpp"

using namespace nearlight::kit;

static void roll(Call& call) {
  const auto images = call.input<Bfloat16, 4>(0);
  const auto rolled = call.output<Bfloat16, 4>(0);
  const auto shift = call.scalar<Index>(1);
  for_each(
      call, rolled.shape, NEARLIGHT_LAMBDA(Index b, Index h, Index w, Index c) {
        rolled(b, h, w, c) = images(b, (h + shift) % images.shape[1], (w + shift) % images.shape[2], c);
      });
}

NEARLIGHT_EXPORT_LOOPS(roll)
