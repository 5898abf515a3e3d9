#include "kit/loops.hpp"

using namespace nearlight::kit;

static void join(Call& call) {
  const auto first = call.input<Bfloat16, 2>(0);
  const auto second = call.input<Bfloat16, 2>(1);
  const auto third = call.input<Bfloat16, 2>(2);
  const auto joined = call.output<Bfloat16, 2>(0);
  const Index a = first.shape[1];
  const Index b = second.shape[1];
  for_each(
      call, joined.shape, NEARLIGHT_LAMBDA(Index n, Index c) {
        joined(n, c) = c < a ? first(n, c) : c < a + b ? second(n, c - a) : third(n, c - a - b);
      });
}

NEARLIGHT_EXPORT_LOOPS(join)
