#include "kit/loops.hpp"

using namespace nearlight::kit;

static void split(Call& call) {
  const auto records = call.input<float, 3>(0);
  const auto fields = call.output<float, 3>(0);
  for_each(
      call, fields.shape,
      NEARLIGHT_LAMBDA(Index b, Index f, Index n) { fields(b, f, n) = records(b, n, f); });
}

NEARLIGHT_EXPORT_LOOPS(split)
