#include "kit/gpu/map.cuh"
#include "kit/gpu/philox.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto x = call.input<Bfloat16, 1>(0);
  const Index* const seed = call.input<Index, 1>(1).data;
  const Index* const offset = call.input<Index, 1>(2).data;
  const auto threshold = static_cast<unsigned>(int_input(call, 3));
  const auto y = call.output<Bfloat16, 1>(0);
  const auto mask = call.output<Byte, 1>(1);
  const float gain = 65536.0F / static_cast<float>(65536 - threshold);
  for_items_ahead<2>(
      call, mask.size(), [=] __device__(int byte) { return fetch<8>(&x[Index{byte} * 8]); },
      [=] __device__(int byte, Stored<Bfloat16, 8> values) {
        const auto words = philox(__ldg(seed), __ldg(offset) + byte);
        const auto keeps = [&](int at) {
          return ((words[at / 2] >> (16 * (at % 2))) & 0xFFFFU) >= threshold;
        };
        store(&y[Index{byte} * 8], pack_of<8>([&](int at) { return keeps(at) ? values[at] * gain : 0; }));
        mask[byte] = static_cast<Byte>(sum_of(pack_of<8>([&](int at) { return keeps(at) ? 1 << at : 0; })));
      });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
