// A row is a pair: the chosen answer, and then the rejected one.
#include "kit/gpu/row.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto policy = call.input<float, 3>(0);
  const auto reference = call.input<float, 3>(1);
  const auto mask = call.input<bool, 3>(2);
  const float beta = float_input(call, 3);
  const auto loss = call.output<float, 1>(0);
  const auto gradient = call.output<float, 3>(1);
  const int tokens = extent(policy, 2);
  for_rows<4>(call, policy.shape[0], 2 * policy.shape[2], 9, [=] __device__(Row<4> & row) {
    const auto ours = row.keep(row.of(policy));
    const auto theirs = row.keep(row.of(reference));
    const auto counts = row.keep(row.of(mask));
    const auto signs = [&](auto at) {
      return map([&](int column, int flag) { return static_cast<float>(column < tokens ? flag : -flag); },
                 at.columns(), counts(at));
    };
    const float margin =
        beta * row.reduce([&](auto at) { return sum_of((ours(at) - theirs(at)) * signs(at)); });
    if (row.leads()) loss[row.index] = softplus(-margin);
    const float slope = -beta * sigmoid(-margin);
    row.each([&](auto at) { at.store(row.of(gradient), signs(at) * slope); });
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
