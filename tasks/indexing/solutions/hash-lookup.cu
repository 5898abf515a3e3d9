#include "kit/gpu/map.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto keys = call.input<Index, 1>(0);
  const auto values = call.input<int, 1>(1);
  const auto queries = call.input<Index, 1>(2);
  const auto found = call.output<int, 1>(0);
  const Index size = keys.size();
  for_items(call, queries.size(), [=] __device__(int item) {
    const Index query = queries[item];
    Index slot = query % size;
    Index key = keys[slot];
    for (Index tried = 1; key != query && key != -1 && tried < size; ++tried) {
      slot = slot + 1 == size ? 0 : slot + 1;
      key = keys[slot];
    }
    found[item] = key == query ? values[slot] : -1;
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
