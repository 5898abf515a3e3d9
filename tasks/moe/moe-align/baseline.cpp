#include "kit/scan.hpp"

using namespace nearlight::kit;

static void align(Call& call) {
  const auto experts = call.input<Int32, 2>(0);
  const auto blocks = call.output<Int32, 2>(0);
  const auto block_experts = call.output<Int32, 1>(1);
  const auto starts = call.output<Int32, 1>(2);
  const Index size = blocks.shape[1];
  const Index count = starts.size() - 1;
  const auto places = call.scratch<Int32>(experts.size());
  const auto unpadded =
      rank_by_bucket(call, places, count, NEARLIGHT_LAMBDA(Index choice) { return experts[choice]; });
  for_each(
      call, starts.shape, NEARLIGHT_LAMBDA(Index e) {
        starts[e] =
            e == count ? 0 : static_cast<Int32>(nearlight::round_up(unpadded(e + 1) - unpadded(e), size));
      });
  sum_earlier(call, starts);
  for_each(
      call, Shape{blocks.size()},
      NEARLIGHT_LAMBDA(Index at) { blocks[at] = static_cast<Int32>(experts.size()); });
  for_each(call, block_experts.shape, NEARLIGHT_LAMBDA(Index m) { block_experts[m] = -1; });
  for_each(
      call, places.shape, NEARLIGHT_LAMBDA(Index choice) {
        const Int32 expert = experts[choice];
        const Index at = starts[expert] + places[choice] - unpadded(expert);
        blocks[at] = static_cast<Int32>(choice);
        if (at % size == 0) block_experts[at / size] = expert;
      });
}

NEARLIGHT_EXPORT_LOOPS(align)
