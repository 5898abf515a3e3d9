// Only the scores that are seen are read.
#include "kit/gpu/logits.cuh"
#include "kit/gpu/map.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto scores = call.input<Bfloat16, 4>(0);
  const auto lengths = call.input<int, 1>(1);
  const float rate = float_input(call, 2) * kLog2OfE;
  const auto probabilities = call.output<Bfloat16, 4>(0);
  const int keys = extent(scores, 3);
  const Divisor queries(keys);
  const Divisor rows_of_sample(scores.shape[1] * keys);
  for_rows<8>(call, scores.shape[0] * scores.shape[1] * keys, keys, 2, [=] __device__(Row<8> & row) {
    const int seen = min(queries.remainder(row.index) + 1, lengths[rows_of_sample.quotient(row.index)]);
    Row<8> hidden = row;
    row.narrow_to(0, seen);
    const auto x = row.keep(row.of(scores), kLowest);
    const float top = largest(row, x);
    const auto weights = [&](auto at) { return quick_exp2((x(at) - top) * rate); };
    const float scale = ptx::reciprocal(row.reduce([&](auto at) { return sum_of(weights(at)); }));
    row.each([&](auto at) { at.store(row.of(probabilities), weights(at) * scale); });
    hidden.narrow_to(seen, keys);
    hidden.each([&](auto at) { at.store(row.of(probabilities), Stored<Bfloat16, 8>{}); });
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
