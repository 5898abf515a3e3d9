// An item is eight weights. A key is a magnitude's bits and then its place, reversed.
#include "kit/gpu/map.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto x = call.input<Bfloat16, 2>(0);
  const auto values = call.output<Bfloat16, 2>(0);
  const auto positions = call.output<Byte, 2>(1);
  for_items_ahead<2>(
      call, positions.size(), [=] __device__(int item) { return fetch<8>(&x[Index{item} * 8]); },
      [=] __device__(int item, Stored<Bfloat16, 8> eight) {
        Stored<Bfloat16, 4> kept{};
        unsigned places = 0;
#pragma unroll
        for (int four = 0; four < 2; ++four) {
          const auto key =
              pack_of<4>([&](int at) { return __float_as_uint(fabsf(eight[(4 * four) + at])) | (3U - at); });
          const unsigned left = max(key[0], key[1]);
          const unsigned right = max(key[2], key[3]);
          const unsigned best = ~max(left, right) & 3U;
          const unsigned second = ~max(min(left, right), max(min(key[0], key[1]), min(key[2], key[3]))) & 3U;
          const unsigned low = min(best, second);
          const unsigned high = max(best, second);
          kept.words[four] = __byte_perm(eight.words[2 * four], eight.words[(2 * four) + 1],
                                         0x1010 + (low * 0x22) + (high * 0x2200));
          places |= (low + (4 * high)) << (4 * four);
        }
        store(&values[Index{item} * 4], kept);
        positions[item] = static_cast<Byte>(places);
      });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
