// A row's lanes take one row of `b` at a time. Its columns differ, so no two lanes add to the same entry.
#include "kit/gpu/segment.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto a_columns = call.input<int, 1>(1);
  const auto a = call.input<float, 1>(2);
  const auto b_offsets = call.input<int, 1>(3);
  const auto b_columns = call.input<int, 1>(4);
  const auto b = call.input<float, 1>(5);
  const auto offsets = call.input<int, 1>(6);
  const auto columns = call.input<int, 1>(7);
  const auto values = call.output<float, 1>(0);
  for_segments(call, call.input<int, 1>(0), 2 * b.size(), [=] __device__(Segment row) {
    const Segment result{row.index, offsets[row.index], offsets[row.index + 1], row.lanes};
    result.each([&](int entry) { values[entry] = 0; });
    for (int left = row.begin; left < row.end; ++left) {
      const int middle = a_columns[left];
      const float factor = a[left];
      const Segment right{middle, b_offsets[middle], b_offsets[middle + 1], row.lanes};
      row.lanes.sync();
      right.each([&](int place) {
        const int column = b_columns[place];
        const float product = factor * b[place];
        const int entry = result.begin + first_where(result.end - result.begin, [&](int at) {
                            return columns[result.begin + at] >= column;
                          });
        if (entry < result.end && columns[entry] == column) values[entry] += product;
      });
    }
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
