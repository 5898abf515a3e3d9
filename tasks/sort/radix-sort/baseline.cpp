#include "kit/scan.hpp"

using namespace nearlight::kit;

struct Pairs {
  Array<Int32, 1> keys;
  Array<Int32, 1> values;
};

static void sort(Call& call) {
  const auto keys = call.input<Int32, 1>(0);
  const auto values = call.input<Int32, 1>(1);
  const auto sorted_keys = call.output<Int32, 1>(0);
  const auto sorted_values = call.output<Int32, 1>(1);
  const auto places = call.scratch<Int32>(keys.size());
  const Pairs spare{call.scratch<Int32>(keys.size()), call.scratch<Int32>(keys.size())};
  Pairs from{keys, values};
  // A stable sort by each byte, from the lowest. With its sign flipped, a key sorts as an unsigned one.
  for (unsigned shift = 0; shift < 32; shift += 8) {
    const Pairs to = shift % 16 == 0 ? spare : Pairs{sorted_keys, sorted_values};
    rank_by_bucket(
        call, places, 256, NEARLIGHT_LAMBDA(Index n) {
          return ((static_cast<std::uint32_t>(from.keys[n]) ^ 0x80000000U) >> shift) % 256;
        });
    for_each(
        call, keys.shape, NEARLIGHT_LAMBDA(Index n) {
          to.keys[places[n]] = from.keys[n];
          to.values[places[n]] = from.values[n];
        });
    from = to;
  }
}

NEARLIGHT_EXPORT_LOOPS(sort)
