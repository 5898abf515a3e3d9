#include "kit/gpu/segment.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto rows = call.input<Bfloat16, 2>(0);
  const auto offsets = call.input<int, 1>(1);
  const auto reversed = call.output<Bfloat16, 2>(0);
  const int bounds = extent(offsets, 0);
  copy_rows(call, rows.shape[0], extent(rows, 1), [=] __device__(int row) {
    const int next = first_where(bounds, [&](int at) { return offsets[at] > row; });
    return RowCopy{&reversed(row, 0), &rows(offsets[next] - 1 - (row - offsets[next - 1]), 0)};
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
