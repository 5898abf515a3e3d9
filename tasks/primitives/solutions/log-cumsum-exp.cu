#include "kit/gpu/logits.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto x = call.input<float, 2>(0);
  const auto y = call.output<float, 2>(0);
  for_rows<4>(call, x.shape[0], x.shape[1], 4, [=] __device__(Row<4> & row) {
    const auto values = row.keep(row.of(x));
    row.scan([&](auto at) { return map([](float one) { return Exponentials{one, 1}; }, values(at)); },
             [&](auto at, auto sums) {
               at.store(row.of(y),
                        map([](Exponentials sum) { return sum.top + quick_log(sum.total); }, sums));
             });
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
