// A row is a whole mask, most of whose packs are empty.
#include "kit/gpu/map.cuh"
#include "kit/gpu/row.cuh"

using namespace nearlight::kit;

namespace {

struct Box {
  int left = INT32_MAX;
  int top = INT32_MAX;
  int right = -1;
  int bottom = -1;
};

__device__ Box joined(Box a, Box b) {
  return {min(a.left, b.left), min(a.top, b.top), max(a.right, b.right), max(a.bottom, b.bottom)};
}

void solve(Call& call) {
  const auto masks = call.input<bool, 3>(0);
  const auto boxes = call.output<int, 2>(0);
  const Divisor width(masks.shape[2]);
  for_rows<16>(call, masks.shape[0], masks.shape[1] * masks.shape[2], 1, [=] __device__(Row<16> & row) {
    const auto pixels = row.keep(row.of(masks));
    Box box;
    row.each([&](auto at) {
      const auto flags = pixels.fetch(at);
      if ((flags.words[0] | flags.words[1] | flags.words[2] | flags.words[3]) == 0) return;
      // The product has a word's four flags side by side in bits 24 to 27.
      int bits = sum_of(pack_of<4>([&](int word) {
        return static_cast<int>((flags.words[word] * 0x01020408U) >> 24U) << (4 * word);
      }));
      const auto add = [&](int bit) {
        const int x = width.remainder(at.column + bit);
        const int y = width.quotient(at.column + bit);
        box = joined(box, {x, y, x, y});
        return y;
      };
      if (add(__ffs(bits) - 1) == add(31 - __clz(bits))) return;
      for (; bits != 0; bits &= bits - 1) add(__ffs(bits) - 1);
    });
    box = row.total(box);
    if (row.leads())
      store(&boxes(row.index, 0),
            box.right < 0 ? Pack<int, 4>{} : Pack<int, 4>{{box.left, box.top, box.right, box.bottom}});
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
