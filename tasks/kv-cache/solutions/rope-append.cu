#include "kit/gpu/map.cuh"
#include "kit/gpu/rotary.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto qkv = call.input<Bfloat16, 4>(0);
  const auto table = call.input<float, 3>(1);
  const auto positions = call.input<int, 1>(2);
  const auto slots = call.input<int, 1>(3);
  const auto new_q = call.output<Bfloat16, 4>(0);
  const auto cache = call.output<Bfloat16, 5>(1);
  const int queries = extent(new_q, 1);
  const int keys = extent(cache, 2);
  const int half = extent(qkv, 3);
  for_packs<8>(call, {qkv.shape[0], qkv.shape[1], half}, [=] __device__(auto at) {
    const int token = at.outer;
    const int key = at.middle - queries;
    const int slot = slots[token];
    const auto x = load_twins(at, &qkv(token, at.middle, 0, 0), half);
    const auto turn = load_twins(at, &table(positions[token], 0, 0), half);
    if (key < keys) {
      store_turned(at, key < 0 ? &new_q(token, at.middle, 0, 0) : &cache(0, slot, key, 0, 0), half, x, turn);
    } else {
      at.store(&cache(1, slot, key - keys, 0, 0), x.first);
      at.store(&cache(1, slot, key - keys, 1, 0), x.second);
    }
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
