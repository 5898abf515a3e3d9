#include <algorithm>
#include <vector>

#include "kit/call.hpp"

using namespace nearlight::kit;

static void align(Call& call) {
  const auto experts = call.input<Int32, 2>(0);
  const auto blocks = call.output<Int32, 2>(0);
  const auto block_experts = call.output<Int32, 1>(1);
  const auto starts = call.output<Int32, 1>(2);
  const Index size = blocks.shape[1];
  std::vector<std::vector<Int32>> choices(static_cast<std::size_t>(starts.size() - 1));
  for (Int32 choice = 0; choice < experts.size(); ++choice) choices[experts[choice]].push_back(choice);

  std::fill_n(blocks.data, blocks.size(), static_cast<Int32>(experts.size()));
  std::fill_n(block_experts.data, block_experts.size(), -1);
  starts[0] = 0;
  for (Int32 expert = 0; expert + 1 < starts.size(); ++expert) {
    const Index filled = nearlight::ceil_div(std::ssize(choices[expert]), size);
    std::copy(choices[expert].begin(), choices[expert].end(), blocks.data + starts[expert]);
    std::fill_n(block_experts.data + (starts[expert] / size), filled, expert);
    starts[expert + 1] = static_cast<Int32>(starts[expert] + (filled * size));
  }
}

NEARLIGHT_ENTRY(align)
