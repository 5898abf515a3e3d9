#include "kit/loops.hpp"

using namespace nearlight::kit;

static void join(Call& call) {
  const auto content = call.input<Bfloat16, 3>(0);
  const auto rotary = call.input<Bfloat16, 2>(1);
  const auto keys = call.output<Bfloat16, 3>(0);
  const Index own = content.shape[2];
  for_each(
      call, keys.shape, NEARLIGHT_LAMBDA(Index t, Index h, Index c) {
        keys(t, h, c) = c < own ? content(t, h, c) : rotary(t, c - own);
      });
}

NEARLIGHT_EXPORT_LOOPS(join)
