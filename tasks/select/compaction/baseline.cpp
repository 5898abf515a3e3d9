#include "kit/scan.hpp"

using namespace nearlight::kit;

static void compact(Call& call) {
  const auto values = call.input<Int32, 1>(0);
  const auto keep = call.input<bool, 1>(1);
  const auto kept = call.output<Int32, 1>(0);
  const auto places = call.scratch<Int32>(values.size());
  for_each(call, values.shape, NEARLIGHT_LAMBDA(Index n) { places[n] = keep[n] ? 1 : 0; });
  sum_earlier(call, places);
  for_each(
      call, values.shape, NEARLIGHT_LAMBDA(Index n) {
        if (keep[n]) kept[places[n]] = values[n];
      });
}

NEARLIGHT_EXPORT_LOOPS(compact)
