#include <algorithm>
#include <utility>
#include <vector>

#include "kit/call.hpp"

using namespace nearlight::kit;

static void sort(Call& call) {
  const auto keys = call.input<Int32, 1>(0);
  const auto values = call.input<Int32, 1>(1);
  const auto sorted_keys = call.output<Int32, 1>(0);
  const auto sorted_values = call.output<Int32, 1>(1);
  // Positions settle ties. Ranges of keys are sorted apart, so that all cores can work.
  using KeysWithPositions = std::vector<std::pair<Int32, Int32>>;
  constexpr int kRanges = 256;
  std::vector<KeysWithPositions> ranges(kRanges);
  for (Int32 n = 0; n < keys.size(); ++n) ranges[(keys[n] >> 24) + (kRanges / 2)].emplace_back(keys[n], n);
#pragma omp parallel for
  for (KeysWithPositions& range : ranges) std::sort(range.begin(), range.end());
  Index n = 0;
  for (const KeysWithPositions& range : ranges) {
    for (const auto& [key, position] : range) {
      sorted_keys[n] = key;
      sorted_values[n++] = values[position];
    }
  }
}

NEARLIGHT_ENTRY(sort)
