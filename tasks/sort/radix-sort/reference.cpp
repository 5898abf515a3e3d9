#include <algorithm>
#include <vector>

#include "kit/call.hpp"

using namespace nearlight::kit;

static void sort(Call& call) {
  const auto keys = call.input<Int32, 1>(0);
  const auto values = call.input<Int32, 1>(1);
  const auto sorted_keys = call.output<Int32, 1>(0);
  const auto sorted_values = call.output<Int32, 1>(1);
  // Ranges of keys are sorted apart, so that all cores can work.
  struct Pair {
    Int32 key;
    Int32 value;
  };
  constexpr int kRanges = 256;
  std::vector<std::vector<Pair>> ranges(kRanges);
  for (Index n = 0; n < keys.size(); ++n)
    ranges[(keys[n] >> 24) + (kRanges / 2)].push_back({keys[n], values[n]});
#pragma omp parallel for
  for (std::vector<Pair>& range : ranges) {
    std::stable_sort(range.begin(), range.end(), [](Pair one, Pair other) { return one.key < other.key; });
  }
  Index n = 0;
  for (const std::vector<Pair>& range : ranges) {
    for (const Pair pair : range) {
      sorted_keys[n] = pair.key;
      sorted_values[n++] = pair.value;
    }
  }
}

NEARLIGHT_ENTRY(sort)
