// A thread reads the same pack of every parent before it writes any beam, so the cache needs no copy.
#include "kit/gpu/map.cuh"

using namespace nearlight::kit;

namespace {

template <int MostBeams>
struct Reorder {
  Array<int, 2> parents;
  Array<Bfloat16, 5> cache;

  template <int Width>
  __device__ void operator()(Spot<Width> at) const {
    Bfloat16* const beams = &cache(at.outer, at.middle, 0, 0, 0);
    const auto parent = pack_of<MostBeams>(
        [&](int beam) { return beam < parents.shape[1] ? parents(at.middle, beam) : beam; });
    const auto held = pack_of<MostBeams>([&](int beam) {
      return parent[beam] == beam ? Stored<Bfloat16, Width>{}
                                  : at.fetch(beams + (parent[beam] * cache.strides[2]));
    });
#pragma unroll
    for (int beam = 0; beam < MostBeams; ++beam) {
      if (parent[beam] != beam) at.store(beams + (beam * cache.strides[2]), held[beam]);
    }
  }
};

void solve(Call& call) {
  const auto parents = call.input<int, 2>(0);
  const auto cache = call.output<Bfloat16, 5>(0);
  const Extent loops{cache.shape[0], cache.shape[1], cache.shape[3] * cache.shape[4]};
  require(parents.shape[1] <= 16, "this solution takes at most 16 beams");
  if (parents.shape[1] <= 6) {
    for_packs<8>(call, loops, Reorder<6>{parents, cache});
  } else {
    for_packs<4>(call, loops, Reorder<16>{parents, cache});
  }
}

}  // namespace

NEARLIGHT_ENTRY(solve)
