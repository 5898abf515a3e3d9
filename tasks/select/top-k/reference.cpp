#include <algorithm>
#include <numeric>
#include <vector>

#include "kit/call.hpp"

using namespace nearlight::kit;

static void choose(Call& call) {
  const auto scores = call.input<float, 2>(0);
  const auto best = call.output<Int32, 2>(0);
#pragma omp parallel for
  for (Index b = 0; b < scores.shape[0]; ++b) {
    std::vector<Int32> positions(static_cast<std::size_t>(scores.shape[1]));
    std::iota(positions.begin(), positions.end(), 0);
    std::partial_sort_copy(positions.begin(), positions.end(), &best(b, 0), &best(b, 0) + best.shape[1],
                           [&](Int32 one, Int32 other) {
                             return scores(b, one) != scores(b, other) ? scores(b, one) > scores(b, other)
                                                                       : one < other;
                           });
  }
}

NEARLIGHT_ENTRY(choose)
