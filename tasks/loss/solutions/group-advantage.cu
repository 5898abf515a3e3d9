// A row is one answer. Each of its warps works out the group's statistics again.
#include "kit/gpu/row.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto rewards = call.input<float, 2>(0);
  const auto lengths = call.input<int, 2>(1);
  const float eps = float_input(call, 3);
  const auto advantages = call.output<float, 3>(0);
  const int answers = extent(rewards, 1);
  for_rows<4>(call, rewards.size(), advantages.shape[2], 0, [=] __device__(Row<4> & row) {
    const float* const group = &rewards(row.index / answers, 0);
    const int length = lengths[row.index];
    const auto over_group = [&](auto term) {
      float sum = 0;
      for (int at = row.lanes.lane; at < answers; at += row.lanes.size) sum += term(group[at]);
      return row.lanes.total(sum);
    };
    const float mean = over_group([](float reward) { return reward; }) / static_cast<float>(answers);
    const float squares = over_group([&](float reward) { return (reward - mean) * (reward - mean); });
    const float score =
        (rewards[row.index] - mean) / (sqrtf(squares / static_cast<float>(answers - 1)) + eps);
    row.each([&](auto at) {
      at.store(row.of(advantages),
               map([&](int column) { return column < length ? score : 0; }, at.columns()));
    });
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
