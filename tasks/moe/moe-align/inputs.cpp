#include "kit/draw.hpp"

using namespace nearlight::kit;

static void make_inputs(Call& call) {
  const Draw draw(call);
  draw.skewed(0, draw.scalar(1));
}

NEARLIGHT_ENTRY(make_inputs)
