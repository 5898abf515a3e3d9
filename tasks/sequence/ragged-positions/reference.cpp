#include "kit/loops.hpp"

using namespace nearlight::kit;

static void number(Call& call) {
  const auto offsets = call.input<Int32, 1>(0);
  const auto sequences = call.output<Int32, 1>(0);
  const auto positions = call.output<Int32, 1>(1);
  for_each(
      call, positions.shape, NEARLIGHT_LAMBDA(Index t) {
        Index low = 0;
        for (Index high = offsets.size() - 1; high - low > 1;) {
          const Index middle = (low + high) / 2;
          (offsets[middle] <= t ? low : high) = middle;
        }
        sequences[t] = static_cast<Int32>(low);
        positions[t] = static_cast<Int32>(t - offsets[low]);
      });
}

NEARLIGHT_EXPORT_LOOPS(number)
