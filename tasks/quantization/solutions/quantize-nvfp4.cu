#include "kit/gpu/codes.cuh"
#include "kit/gpu/map.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto x = call.input<Bfloat16, 3>(0);
  const auto global_scale = call.input<float, 1>(1);
  const auto codes = call.output<Byte, 3>(0);
  const auto scales = call.output<Byte, 2>(1);
  for_items(call, scales.size(), [=] __device__(int block) {
    store_nvfp4(load<16>(x.data + (Index{block} * 16)), global_scale[0], &codes[Index{block} * 8],
                &scales[block]);
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
