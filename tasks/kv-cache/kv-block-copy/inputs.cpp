#include "kit/draw.hpp"

using namespace nearlight::kit;

static void make_inputs(Call& call) {
  const Draw draw(call);
  draw.disjoint(0, 1, draw.extent(2, 2));
  draw.normal(2);
}

NEARLIGHT_ENTRY(make_inputs)
