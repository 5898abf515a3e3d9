#include "kit/draw.hpp"

using namespace nearlight::kit;

static void make_inputs(Call& call) { Draw(call).bits(0); }

NEARLIGHT_ENTRY(make_inputs)
