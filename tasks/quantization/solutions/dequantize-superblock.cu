// An item is eight weights, so a warp has a block.
#include "kit/gpu/map.cuh"

using namespace nearlight::kit;

namespace {

struct Piece {
  Stored<Byte, 16> head;
  Stored<Byte, 8> codes;
};

void solve(Call& call) {
  const auto blocks = call.input<Byte, 2>(0);
  const auto weight = call.output<Half, 2>(0);
  for_items_ahead<4>(
      call, weight.size() / 8,
      [=] __device__(int item) {
        const Byte* const block = blocks.data + (Index{item >> 5} * 144);
        return Piece{fetch<16>(block), fetch<8>(block + 16 + ((item & 24) * 4) + ((item & 3) * 8))};
      },
      [=] __device__(int item, Piece piece) {
        const unsigned run = (item >> 2) & 7;
        const auto byte_of = [&](int word) { return (piece.head.words[word] >> (8 * (run % 4))) & 255U; };
        const auto six_bits = [&](unsigned early, unsigned late) {
          return static_cast<float>(run < 4 ? early & 63U : late | (early >> 6U << 4U));
        };
        const float scale = six_bits(byte_of(1), byte_of(3) & 15U) * ptx::float_of_half(piece.head.words[0]);
        const float least =
            six_bits(byte_of(2), byte_of(3) >> 4U) * ptx::float_of_half(piece.head.words[0] >> 16U);
        for (unsigned& word : piece.codes.words) word = (word >> (4 * (run % 2))) & 0x0F0F0F0FU;
        const auto codes = pack_of<8>([&](int at) {
          return __uint_as_float(__byte_perm(piece.codes.words[at / 4], 0x4B000000U, 0x7440 + (at % 4))) -
                 0x1p23F;
        });
        store(&weight[Index{item} * 8], (codes * scale) - least);
      });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
