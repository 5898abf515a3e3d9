#include "kit/draw.hpp"

using namespace nearlight::kit;

static void make_inputs(Call& call) {
  const Draw draw(call);
  draw.uniform(0, 16);
}

NEARLIGHT_ENTRY(make_inputs)
