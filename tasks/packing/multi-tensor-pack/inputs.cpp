#include "kit/draw.hpp"

using namespace nearlight::kit;

static void make_inputs(Call& call) {
  const Draw draw(call);
  for (int number = 0; number < call.output_count(); ++number) draw.normal(number);
}

NEARLIGHT_ENTRY(make_inputs)
