// A scan lists each frame's row, or -1, and the rows are then copied.
#include "kit/gpu/row.cuh"
#include "kit/gpu/segment.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto rows = call.input<Bfloat16, 3>(0);
  const auto durations = call.input<int, 2>(1);
  const auto frames = call.output<Bfloat16, 3>(0);
  const auto lengths = call.output<int, 1>(1);
  const int count = extent(rows, 1);
  const int most = extent(frames, 1);
  const int width = extent(rows, 2);
  const auto sources = call.scratch<int>(frames.shape[0] * most);
  count_as_int(durations.size());
  for_rows<4>(call, rows.shape[0], count, 4, [=] __device__(Row<4> & row) {
    int* const listed = &sources[Index{row.index} * most];
    const auto spans = row.keep(row.of(durations));
    const int length = min(most, row.reduce([&](auto at) { return sum_of(spans(at)); }));
    if (row.leads()) lengths[row.index] = length;
    for (int frame = length + row.rank(); frame < most; frame += row.size()) listed[frame] = -1;
    row.scan(spans, [&](auto at, auto ends) {
      const auto starts = ends - at.masked(spans(at));
#pragma unroll
      for (int next = 0; next < 4; ++next) {
        for (int frame = starts[next]; frame < min(ends[next], most); ++frame)
          listed[frame] = (row.index * count) + at.column + next;
      }
    });
  });
  copy_rows(call, sources.size(), width, [=] __device__(int frame) {
    const int source = sources[frame];
    return RowCopy{&frames[Index{frame} * width], source < 0 ? nullptr : &rows[Index{source} * width]};
  });
}

}  // namespace

NEARLIGHT_ENTRY_WITH_SCRATCH(solve)
