#include "kit/gpu/segment.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto rows = call.input<Bfloat16, 2>(0);
  const auto offsets = call.input<int, 1>(1);
  const int ranks = int_input(call, 2);
  const auto shards = call.output<Bfloat16, 3>(0);
  const int bounds = extent(offsets, 0);
  copy_rows(call, rows.shape[0], extent(rows, 1), [=] __device__(int row) {
    const int next = first_where(bounds, [&](int at) { return offsets[at] > row; });
    const int start = offsets[next - 1];
    const int size = (offsets[next] - start) / (2 * ranks);
    const int chunk = (row - start) / size;
    const bool is_late = chunk >= ranks;
    const int place = (start / ranks) + (is_late ? size : 0) + ((row - start) % size);
    return RowCopy{&shards(is_late ? (2 * ranks) - 1 - chunk : chunk, place, 0), &rows(row, 0)};
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
