#include "kit/gpu/segment.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto a = call.input<Bfloat16, 2>(0);
  const auto a_offsets = call.input<int, 1>(1);
  const auto b = call.input<Bfloat16, 2>(2);
  const auto b_offsets = call.input<int, 1>(3);
  const auto both = call.output<Bfloat16, 2>(0);
  const auto offsets = call.output<int, 1>(1);
  const int bounds = extent(offsets, 0);
  const int rows = extent(both, 0);
  if (rows == 0) fill_with_zeros(call, offsets);
  copy_rows(call, rows, extent(both, 1), [=] __device__(int row) {
    for (Index bound = row; bound < bounds; bound += rows)
      offsets[bound] = a_offsets[bound] + b_offsets[bound];
    const int next = first_where(bounds, [&](int at) { return a_offsets[at] + b_offsets[at] > row; });
    const int in_a = row - b_offsets[next - 1];
    return RowCopy{&both(row, 0), in_a < a_offsets[next] ? &a(in_a, 0) : &b(row - a_offsets[next], 0)};
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
