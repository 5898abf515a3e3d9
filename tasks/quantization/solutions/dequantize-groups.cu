// A thread has eight words, which are 8 x 8 weights.
#include "kit/gpu/map.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto codes = call.input<int, 2>(0);
  const auto zeros = call.input<int, 2>(1);
  const auto scales = call.input<Half, 2>(2);
  const auto groups = call.input<int, 1>(3);
  const auto weight = call.output<Half, 2>(0);
  for_packs<1>(call, {1, codes.shape[0], zeros.shape[1]}, [=] __device__(Spot<1> at) {
    const int column = at.column * 8;
    const auto words = fetch<8>(&codes(at.middle, 0) + column);
    const auto group = load<8>(&groups[at.middle * 8]);
    const auto zero = map([&](int one) { return static_cast<unsigned>(zeros(one, at.column)); }, group);
    const auto scale = map([&](int one) { return fetch<8>(&scales(one, 0) + column); }, group);
    // As the float 2^23 + the nibble.
    const auto nibble = [](unsigned word, int number) {
      return __uint_as_float(((word >> (4 * number)) & 15U) | 0x4B000000U);
    };
#pragma unroll
    for (int row = 0; row < 8; ++row) {
      const auto steps =
          pack_of<8>([&](int next) { return nibble(words.words[next], row) - nibble(zero[row], next); });
      store(&weight((at.middle * 8) + row, 0) + column, steps * widened(scale[row]));
    }
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
