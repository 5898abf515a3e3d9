// Only the logits of masked positions are read. The others get a confidence of zero.
#include "kit/gpu/logits.cuh"
#include "kit/gpu/map.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto logits = call.input<Bfloat16, 3>(0);
  const auto counts = call.input<int, 1>(1);
  const int mask_token = int_input(call, 2);
  const auto tokens = call.output<int, 2>(0);
  const auto guesses = call.scratch<FirstLargest>(tokens.size());
  const int length = extent(tokens, 1);
  for_rows<8>(call, tokens.size(), logits.shape[2], 2, [=] __device__(Row<8> & row) {
    FirstLargest guess{0, 0};
    if (tokens[row.index] == mask_token && counts[row.index / length] > 0) {
      const auto x = row.keep(row.of(logits), kLowest);
      const FirstLargest best = row.lanes.total(own_first_largest(row, [&](auto at) { return x.fetch(at); }));
      const float top = fmaxf(best.value, kLowest);
      const float sum = row.lanes.total(row.own([&](auto at) { return sum_of(quick_exp(x(at) - top)); }));
      const auto both = row.over_warps(Both<FirstLargest, Exponentials>{best, {top, sum}}).total;
      guess = {1 / both.second.total, both.first.place};
    }
    if (row.leads()) guesses[row.index] = guess;
  });
  for_items(call, tokens.size(), [=] __device__(int position) {
    const int sample = position / length;
    const FirstLargest guess = guesses[position];
    int rank = 0;
#pragma unroll 8
    for (int other = 0; other < length; ++other)
      rank += guesses[(sample * length) + other].value > guess.value ? 1 : 0;
    if (guess.value > 0 && rank < counts[sample]) tokens[position] = guess.place;
  });
}

}  // namespace

NEARLIGHT_ENTRY_WITH_SCRATCH(solve)
