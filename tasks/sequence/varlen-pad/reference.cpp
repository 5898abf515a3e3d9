#include "kit/loops.hpp"

using namespace nearlight::kit;

static void pad(Call& call) {
  const auto packed = call.input<Bfloat16, 2>(0);
  const auto offsets = call.input<Int32, 1>(1);
  const auto padded = call.output<Bfloat16, 3>(0);
  for_each(
      call, padded.shape, NEARLIGHT_LAMBDA(Index b, Index i, Index d) {
        const Index row = offsets[b] + i;
        padded(b, i, d) = row < offsets[b + 1] ? packed(row, d) : Bfloat16(0);
      });
}

NEARLIGHT_EXPORT_LOOPS(pad)
