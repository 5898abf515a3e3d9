#include "kit/loops.hpp"

using namespace nearlight::kit;

static void choose(Call& call) {
  const auto scores = call.input<float, 2>(0);
  const auto best = call.output<Int32, 2>(0);
  constexpr Index kShares = 512;
  const Index columns = scores.shape[1];
  const auto leaders = call.scratch<Int32>(scores.shape[0] * kShares);
  const auto comes_before = NEARLIGHT_LAMBDA(Index b, Index one, Index other) {
    return scores(b, one) != scores(b, other) ? scores(b, one) > scores(b, other) : one < other;
  };
  // Each round finds the first of those that come after the last round's: in each share of a row, then among
  // these.
  for (Index k = 0; k < best.shape[1]; ++k) {
    for_each(
        call, Shape{scores.shape[0], kShares}, NEARLIGHT_LAMBDA(Index b, Index share) {
          Index leader = -1;
          for (Index n = share; n < columns; n += kShares) {
            const bool is_left = k == 0 || comes_before(b, best(b, k - 1), n);
            if (is_left && (leader < 0 || comes_before(b, n, leader))) leader = n;
          }
          leaders[(b * kShares) + share] = static_cast<Int32>(leader);
        });
    for_each(
        call, Shape{scores.shape[0]}, NEARLIGHT_LAMBDA(Index b) {
          Int32 leader = -1;
          for (Index share = 0; share < kShares; ++share) {
            const Int32 n = leaders[(b * kShares) + share];
            if (n >= 0 && (leader < 0 || comes_before(b, n, leader))) leader = n;
          }
          best(b, k) = leader;
        });
  }
}

NEARLIGHT_EXPORT_LOOPS(choose)
