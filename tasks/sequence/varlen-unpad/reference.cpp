#include "kit/loops.hpp"

using namespace nearlight::kit;

static void unpad(Call& call) {
  const auto padded = call.input<Bfloat16, 3>(0);
  const auto offsets = call.input<Int32, 1>(1);
  const auto packed = call.output<Bfloat16, 2>(0);
  for_each(
      call, padded.shape, NEARLIGHT_LAMBDA(Index b, Index i, Index d) {
        const Index row = offsets[b] + i;
        if (row < offsets[b + 1]) packed(row, d) = padded(b, i, d);
      });
}

NEARLIGHT_EXPORT_LOOPS(unpad)
