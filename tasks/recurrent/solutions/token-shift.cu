#include "kit/gpu/map.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto x = call.input<Bfloat16, 3>(0);
  const auto last = call.input<Bfloat16, 2>(1);
  const auto ratios = call.input<Bfloat16, 2>(2);
  const auto mixed = call.output<Bfloat16, 4>(0);
  const int count = extent(ratios, 0);
  constexpr int kAtOnce = 6;
  for_packs<8>(call, {x.shape[0], x.shape[1], x.shape[2]}, [=] __device__(auto at) {
    const auto now = at.fetch(&x(at.outer, at.middle, 0));
    const auto before = at.fetch(at.middle == 0 ? &last(at.outer, 0) : &x(at.outer, at.middle - 1, 0));
    for (int first = 0; first < count; first += kAtOnce) {
      const auto held =
          pack_of<kAtOnce>([&](int next) { return at.fetch(&ratios(min(first + next, count - 1), 0)); });
      const auto step = widened(before) - widened(now);
#pragma unroll
      for (int next = 0; next < kAtOnce; ++next) {
        if (first + next < count)
          at.store(&mixed(first + next, at.outer, at.middle, 0), widened(now) + (step * widened(held[next])));
      }
    }
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
