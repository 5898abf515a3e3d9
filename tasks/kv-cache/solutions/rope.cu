#include "kit/gpu/map.cuh"
#include "kit/gpu/rotary.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto q = call.input<Bfloat16, 4>(0);
  const auto k = call.input<Bfloat16, 4>(1);
  const auto table = call.input<float, 3>(2);
  const auto positions = call.input<int, 1>(3);
  const auto new_q = call.output<Bfloat16, 4>(0);
  const auto new_k = call.output<Bfloat16, 4>(1);
  const int half = extent(q, 3);
  for_packs<8>(call, {q.shape[0], q.shape[1] + k.shape[1], half}, [=] __device__(auto at) {
    const HeadOf head(q, k, at.outer, at.middle);
    const auto x = load_twins(at, head.in(q, k), half);
    store_turned(at, head.in(new_q, new_k), half, x, load_twins(at, &table(positions[at.outer], 0, 0), half));
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
