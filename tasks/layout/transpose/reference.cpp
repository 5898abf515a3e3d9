#include "kit/loops.hpp"

using namespace nearlight::kit;

static void transpose(Call& call) {
  const auto matrix = call.input<Bfloat16, 2>(0);
  const auto transposed = call.output<Bfloat16, 2>(0);
  for_each(call, transposed.shape, NEARLIGHT_LAMBDA(Index n, Index m) { transposed(n, m) = matrix(m, n); });
}

NEARLIGHT_EXPORT_LOOPS(transpose)
