#include "kit/gpu/logits.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto logits = call.input<Bfloat16, 2>(0);
  const auto tokens = call.input<int, 1>(1);
  const auto old = call.input<float, 1>(2);
  const auto reference = call.input<float, 1>(3);
  const auto advantages = call.input<float, 1>(4);
  const float clip = float_input(call, 5);
  const float beta = float_input(call, 6);
  const auto loss = call.output<float, 1>(0);
  const auto gradient = call.output<Bfloat16, 2>(1);
  for_rows<8>(call, logits.shape[0], logits.shape[1], 2, [=] __device__(Row<8> & row) {
    const int token = tokens[row.index];
    if (token < 0) {
      if (row.leads()) loss[row.index] = 0;
      row.each([&](auto at) { at.store(row.of(gradient), Stored<Bfloat16, 8>{}); });
      return;
    }
    const auto x = row.keep(row.of(logits), kLowest);
    const float picked = row.of(logits)[token];
    const Floats<3> given{{old[row.index], reference[row.index], advantages[row.index]}};
    const Exponentials sum = exponentials(row, x);
    const float log = sum.log_share(picked);
    const float ratio = expf(log - given[0]);
    const float gap = given[1] - log;
    const float free = ratio * given[2];
    const float clipped = clamped(ratio, 1 - clip, 1 + clip) * given[2];
    const float rise = expm1f(gap);
    if (row.leads()) loss[row.index] = (beta * (rise - gap)) - fminf(free, clipped);
    const float slope = (-beta * rise) - (free <= clipped ? free : 0);
    row.each(
        [&](auto at) { at.store(row.of(gradient), at.added_at(sum.shares(x(at), -slope), token, slope)); });
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
