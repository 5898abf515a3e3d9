#include "kit/gpu/map.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto packed = call.input<Bfloat16, 4>(0);
  const auto q = call.output<Bfloat16, 4>(0);
  const auto k = call.output<Bfloat16, 4>(1);
  const auto v = call.output<Bfloat16, 4>(2);
  const int queries = extent(q, 1);
  const int keys = extent(k, 1);
  const Divisor tokens(packed.shape[1]);
  for_packs<8>(call, {packed.shape[0] * packed.shape[1], packed.shape[2], packed.shape[3]},
               [=] __device__(auto at) {
                 const int sample = tokens.quotient(at.outer);
                 const int token = tokens.remainder(at.outer);
                 const int key = at.middle - queries;
                 const auto held = at.fetch(&packed(sample, token, at.middle, 0));
                 if (key < 0) {
                   at.store(&q(sample, at.middle, token, 0), held);
                 } else {
                   at.store(key < keys ? &k(sample, key, token, 0) : &v(sample, key - keys, token, 0), held);
                 }
               });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
