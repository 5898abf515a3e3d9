#include "kit/loops.hpp"

using namespace nearlight::kit;

static void scatter(Call& call) {
  const auto values = call.input<float, 2>(0);
  const auto rows = call.input<Int32, 1>(1);
  const auto table = call.output<float, 2>(0);
  for_each(call, values.shape, NEARLIGHT_LAMBDA(Index n, Index d) { table(rows[n], d) = values(n, d); });
}

NEARLIGHT_EXPORT_LOOPS(scatter)
