#include "kit/gpu/codes.cuh"
#include "kit/gpu/map.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto x = call.input<Bfloat16, 3>(0);
  const auto signs = call.input<std::int8_t, 1>(1);
  const auto global_scale = call.input<float, 1>(2);
  const auto codes = call.output<Byte, 3>(0);
  const auto scales = call.output<Byte, 2>(1);
  for_items(call, scales.size(), [=] __device__(int block) {
    auto stored = fetch<16>(x.data + (Index{block} * 16));
    const auto flips = fetch<16>(signs.data);
    // Each sign's byte goes over its value's high byte.
#pragma unroll
    for (int at = 0; at < 8; ++at)
      stored.words[at] ^= __byte_perm(flips.words[at / 2], 0, at % 2 == 0 ? 0x1404 : 0x3424) & 0x80008000U;
    Floats<16> values = widened(stored);
#pragma unroll
    for (int span = 1; span < 16; span *= 2) {
      values = pack_of<16>([&](int at) {
        return (at & span) == 0 ? values[at] + values[at ^ span] : values[at ^ span] - values[at];
      });
    }
    // The transform's factor of a quarter is in the scale.
    store_nvfp4(values, 4 * global_scale[0], &codes[Index{block} * 8], &scales[block]);
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
