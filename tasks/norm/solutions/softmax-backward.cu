#include "kit/gpu/row.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto dy = call.input<Bfloat16, 2>(0);
  const auto y = call.input<Bfloat16, 2>(1);
  const auto dx = call.output<Bfloat16, 2>(0);
  for_rows<8>(call, y.shape[0], y.shape[1], 4, [=] __device__(Row<8> & row) {
    const auto slopes = row.keep(row.of(dy));
    const auto shares = row.keep(row.of(y));
    const float mean = row.reduce([&](auto at) { return sum_of(slopes(at) * shares(at)); });
    row.each([&](auto at) { at.store(row.of(dx), shares(at) * (slopes(at) - mean)); });
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
