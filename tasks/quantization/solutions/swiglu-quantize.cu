// 16 lanes share a group.
#include "kit/gpu/codes.cuh"
#include "kit/gpu/map.cuh"
#include "kit/gpu/team.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto x = call.input<Bfloat16, 4>(0);
  const auto codes = call.output<Byte, 3>(0);
  const auto scales = call.output<float, 2>(1);
  for_packs<1>(call, {x.shape[0], x.shape[2], 16}, [=] __device__(Spot<1> at) {
    const int column = at.column * 8;
    const Floats<8> gate = load<8>(&x(at.outer, 0, at.middle, 0) + column);
    const Floats<8> y = silu(gate) * load<8>(&x(at.outer, 1, at.middle, 0) + column);
    const E4m3Scale scale(Lanes(16).largest(magnitude_of(y)));
    if (column == 0) scales(at.outer, at.middle) = scale.value();
    store(&codes(at.outer, at.middle, 0) + column, to_e4m3(y * ptx::reciprocal(scale.value())));
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
