#include "kit/draw.hpp"

using namespace nearlight::kit;

static void make_inputs(Call& call) {
  const Draw draw(call);
  draw.bits(0);
  draw.ones(1, draw.scalar(2));
}

NEARLIGHT_ENTRY(make_inputs)
