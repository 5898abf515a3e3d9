#include "kit/loops.hpp"

using namespace nearlight::kit;

static void repack(Call& call) {
  const auto by_rows = call.input<Int32, 2>(0);
  const auto by_columns = call.output<Int32, 2>(0);
  for_each(
      call, by_columns.shape, NEARLIGHT_LAMBDA(Index k, Index c) {
        std::uint32_t word = 0;
        for (int i = 0; i < 8; ++i) {
          const Index n = (8 * c) + (2 * (i % 4)) + (i / 4);
          const std::uint32_t weight = (static_cast<std::uint32_t>(by_rows(k / 8, n)) >> (4 * (k % 8))) % 16;
          word |= weight << (4 * i);
        }
        by_columns(k, c) = static_cast<Int32>(word);
      });
}

NEARLIGHT_EXPORT_LOOPS(repack)
