#include "kit/draw.hpp"

using namespace nearlight::kit;

static void make_inputs(Call& call) {
  const Draw draw(call);
  draw.normal(0);
  draw.distinct(1, draw.extent(2, 0));
  draw.normal(2);
}

NEARLIGHT_ENTRY(make_inputs)
