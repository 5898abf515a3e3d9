#include "kit/draw.hpp"

using namespace nearlight::kit;

static void make_inputs(Call& call) {
  const Draw draw(call);
  draw.normal(0);
  draw.offsets(1, draw.extent(0, 0), draw.scalar(2));
}

NEARLIGHT_ENTRY(make_inputs)
