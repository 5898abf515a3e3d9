// Whole rows are read only at the position of the last draw.
#include "kit/gpu/logits.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto target = call.input<float, 3>(0);
  const auto draft = call.input<float, 3>(1);
  const auto proposed = call.input<int, 2>(2);
  const auto coins = call.input<float, 2>(3);
  const auto uniforms = call.input<float, 1>(4);
  const auto tokens = call.output<int, 2>(0);
  const auto counts = call.output<int, 1>(1);
  const int drafts = extent(proposed, 1);
  const auto of_row = [=] __device__(Row<4> & row) {
    const int b = row.index;
    const float uniform = uniforms[b];
    FirstLargest refusal{0, drafts};
    for (int at = row.lanes.lane; at < drafts; at += row.lanes.size) {
      const int token = proposed(b, at);
      if (coins(b, at) * draft(b, at, token) >= target(b, at, token)) refusal = joined(refusal, {0, at});
    }
    const int accepted = row.lanes.total(refusal).place;
    const auto wanted = row.keep(&target(b, accepted, 0));
    auto offered = wanted;
    if (accepted < drafts) offered = row.keep(&draft(b, accepted, 0));
    if (row.leads()) counts[b] = accepted + 1;
    for (int at = row.rank(); at <= drafts; at += row.size()) {
      if (at != accepted) tokens(b, at) = at < accepted ? proposed(b, at) : -1;
    }
    const auto excess = [&](auto at) {
      return accepted < drafts ? relu(wanted(at) - offered(at)) : wanted(at);
    };
    draw(row, excess, uniform, &tokens(b, accepted));
  };
  for_rows<4>(call, target.shape[0], target.shape[2], 8, of_row, kBusyRows);
}

}  // namespace

NEARLIGHT_ENTRY(solve)
