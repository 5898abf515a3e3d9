#include "kit/draw.hpp"

using namespace nearlight::kit;

static void make_inputs(Call& call) {
  const Draw draw(call);
  draw.recurring(0, (draw.extent(0, 0) / 2) + 1);
  draw.bits(1);
}

NEARLIGHT_ENTRY(make_inputs)
