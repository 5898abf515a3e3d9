#include "kit/gpu/row.cuh"
#include "kit/gpu/segment.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto tokens = call.input<int, 1>(0);
  const auto patches = call.input<Bfloat16, 2>(1);
  const int placeholder = int_input(call, 2);
  const auto embeddings = call.output<Bfloat16, 2>(0);
  const auto places = call.scratch<int>(patches.shape[0]);
  for_rows<4>(call, 1, tokens.size(), 4, [=] __device__(Row<4> & row) {
    const auto text = row.keep(tokens.data);
    const auto is_image = [&](auto at) {
      return map([&](int token) { return token == placeholder ? 1 : 0; }, text(at));
    };
    row.scan(is_image, [&](auto at, auto counts) {
      const auto flags = at.masked(is_image(at));
#pragma unroll
      for (int next = 0; next < 4; ++next) {
        if (flags[next] != 0) places[counts[next] - 1] = at.column + next;
      }
    });
  });
  copy_rows(call, patches.shape[0], extent(patches, 1),
            [=] __device__(int patch) { return RowCopy{&embeddings(places[patch], 0), &patches(patch, 0)}; });
}

}  // namespace

NEARLIGHT_ENTRY_WITH_SCRATCH(solve)
