#include "kit/loops.hpp"

using namespace nearlight::kit;

static void pack(Call& call) {
  const auto flags = call.input<bool, 1>(0);
  const auto packed = call.output<std::uint8_t, 1>(0);
  for_each(
      call, packed.shape, NEARLIGHT_LAMBDA(Index m) {
        unsigned bits = 0;
        for (int i = 0; i < 8 && (8 * m) + i < flags.size(); ++i) bits |= (flags[(8 * m) + i] ? 1U : 0U) << i;
        packed[m] = static_cast<std::uint8_t>(bits);
      });
}

NEARLIGHT_EXPORT_LOOPS(pack)
