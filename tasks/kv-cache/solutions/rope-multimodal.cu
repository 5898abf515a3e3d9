#include "kit/gpu/map.cuh"
#include "kit/gpu/rotary.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto q = call.input<Bfloat16, 4>(0);
  const auto k = call.input<Bfloat16, 4>(1);
  const auto table = call.input<float, 3>(2);
  const auto positions = call.input<int, 2>(3);
  const int times = int_input(call, 4);
  const int rows = int_input(call, 5);
  const auto new_q = call.output<Bfloat16, 4>(0);
  const auto new_k = call.output<Bfloat16, 4>(1);
  const int half = extent(q, 3);
  const auto rotate = [=] __device__(auto at) {
    const HeadOf head(q, k, at.outer, at.middle);
    const int section = (at.column >= times ? 1 : 0) + (at.column >= times + rows ? 1 : 0);
    const auto x = load_twins(at, head.in(q, k), half);
    store_turned(at, head.in(new_q, new_k), half, x,
                 load_twins(at, &table(positions(section, at.outer), 0, 0), half));
  };
  // No pack may lie in two sections.
  for_packs<8>(call, {q.shape[0], q.shape[1] + k.shape[1], half}, rotate, times | rows);
}

}  // namespace

NEARLIGHT_ENTRY(solve)
