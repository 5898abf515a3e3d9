// A warp writes its stretch of the dense gradient, and then mends it at the teacher's tokens.
#include "kit/gpu/logits.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto student = call.input<Bfloat16, 2>(0);
  const auto tokens = call.input<int, 2>(1);
  const auto log_p = call.input<float, 2>(2);
  const auto loss = call.output<float, 1>(0);
  const auto gradient = call.output<Bfloat16, 2>(1);
  const int count = extent(tokens, 1);
  for_rows<8>(call, student.shape[0], student.shape[1], 2, [=] __device__(Row<8> & row) {
    const auto x = row.keep(row.of(student), kLowest);
    const int* const stored = &tokens(row.index, 0);
    const float* const logs = &log_p(row.index, 0);
    // The mass, and the part of the loss that needs no normalizer. Logits count from the row's first.
    const float base = row.of(student)[0];
    Floats<2> own{};
    for (int at = row.rank(); at < count; at += row.size()) {
      const float p = expf(logs[at]);
      own = own + Floats<2>{{p, p * (logs[at] - (row.of(student)[stored[at]] - base))}};
    }
    const auto both =
        row.over_warps(Both<Exponentials, Floats<2>>{warp_exponentials(row, x), row.lanes.total(own)}).total;
    const Exponentials sum = both.first;
    const float mass = both.second[0];
    if (row.leads()) loss[row.index] = both.second[1] - (mass * sum.log_share(base));
    row.each([&](auto at) { at.store(row.of(gradient), sum.shares(x(at), mass)); });
    row.lanes.sync();
#pragma unroll 4
    for (int at = row.lanes.lane; at < count; at += row.lanes.size) {
      const int token = __ldg(stored + at);
      if (row.owns(token))
        store(row.of(gradient) + token, sum.shares(load<1>(row.of(student) + token), mass) - expf(logs[at]));
    }
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
