#include "kit/loops.hpp"

using namespace nearlight::kit;

static void route(Call& call) {
  const auto tokens = call.input<Bfloat16, 2>(0);
  const auto places = call.input<Int32, 2>(1);
  const auto routed = call.output<Bfloat16, 2>(0);
  const Shape copies{places.shape[0], places.shape[1], tokens.shape[1]};
  for_each(
      call, copies, NEARLIGHT_LAMBDA(Index t, Index k, Index d) { routed(places(t, k), d) = tokens(t, d); });
}

NEARLIGHT_EXPORT_LOOPS(route)
