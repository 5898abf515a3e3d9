#include "kit/loops.hpp"

using namespace nearlight::kit;

static void gather(Call& call) {
  const auto table = call.input<Bfloat16, 2>(0);
  const auto rows = call.input<Int32, 1>(1);
  const auto picked = call.output<Bfloat16, 2>(0);
  for_each(call, picked.shape, NEARLIGHT_LAMBDA(Index n, Index d) { picked(n, d) = table(rows[n], d); });
}

NEARLIGHT_EXPORT_LOOPS(gather)
