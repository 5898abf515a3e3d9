#include "kit/scan.hpp"

using namespace nearlight::kit;

static void encode(Call& call) {
  const auto keys = call.input<Int32, 1>(0);
  const auto values = call.output<Int32, 1>(0);
  const auto lengths = call.output<Int32, 1>(1);
  const auto runs_ended = call.scratch<Int32>(keys.size());
  const auto ends = call.scratch<Int32>(values.size());
  const auto is_last = NEARLIGHT_LAMBDA(Index n) { return n + 1 == keys.size() || keys[n] != keys[n + 1]; };
  for_each(call, keys.shape, NEARLIGHT_LAMBDA(Index n) { runs_ended[n] = is_last(n) ? 1 : 0; });
  sum_earlier(call, runs_ended);
  for_each(
      call, keys.shape, NEARLIGHT_LAMBDA(Index n) {
        if (is_last(n)) ends[runs_ended[n]] = static_cast<Int32>(n + 1);
      });
  for_each(
      call, values.shape, NEARLIGHT_LAMBDA(Index run) {
        values[run] = keys[ends[run] - 1];
        lengths[run] = ends[run] - (run == 0 ? 0 : ends[run - 1]);
      });
}

NEARLIGHT_EXPORT_LOOPS(encode)
