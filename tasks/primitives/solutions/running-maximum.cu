// Few long rows are cut into pieces, whose peaks a first pass finds.
#include "kit/gpu/row.cuh"

using namespace nearlight::kit;

namespace {

constexpr int kPiece = 8192;

struct Peak {
  int value = INT32_MIN;
  int place = -1;
};

__device__ Peak joined(Peak a, Peak b) {
  return a.value > b.value || (a.value == b.value && a.place > b.place) ? a : b;
}

struct Pieces {
  Array<int, 2> x;
  int count;  // in a row
  Peak* peaks;

  // Of the piece's row of `x`, from the piece's start on.
  struct Start {
    Index flat;
    int column;
  };

  __device__ Start enter(Row<4>& row) const {
    const int column = row.index % count * kPiece;
    if (count > 1) row.narrow_to(0, min(kPiece, static_cast<int>(x.shape[1]) - column));
    return {(row.index / count * x.shape[1]) + column, column};
  }
};

__device__ Pack<Peak, 4> peaks_of(Pack<int, 4> values, Pack<int, 4> places) {
  return map([](int value, int place) { return Peak{value, place}; }, values, places);
}

void solve(Call& call) {
  const auto x = call.input<int, 2>(0);
  const auto maxima = call.output<int, 2>(0);
  const auto places = call.output<int, 2>(1);
  const int count = nearlight::ceil_div(extent(x, 1), kPiece);
  const Index rows = x.shape[0] * count;
  const Pieces pieces{x, count, call.scratch<Peak>(rows).data};
  if (count > 1) {
    for_rows<4>(call, rows, kPiece, 4, [=] __device__(Row<4> & row) {
      const auto start = pieces.enter(row);
      const auto values = row.keep(&x[start.flat]);
      const Peak peak = row.reduce([&](auto at) {
        return fold(at.masked(peaks_of(values(at), at.columns() + start.column)),
                    [](Peak a, Peak b) { return joined(a, b); });
      });
      if (row.leads()) pieces.peaks[row.index] = peak;
    });
  }
  for_rows<4>(call, rows, count > 1 ? kPiece : x.shape[1], 4, [=] __device__(Row<4> & row) {
    const auto start = pieces.enter(row);
    const auto values = row.keep(&x[start.flat]);
    Peak before;
    for (int earlier = row.index - (row.index % count) + row.rank(); earlier < row.index;
         earlier += row.size())
      before = joined(before, pieces.peaks[earlier]);
    if (count > 1) before = row.total(before);
    row.scan([&](auto at) { return peaks_of(values(at), at.columns() + start.column); },
             [&](auto at, auto own) {
               const auto peaks = map([&](Peak one) { return joined(before, one); }, own);
               at.store(&maxima[start.flat], map([](Peak one) { return one.value; }, peaks));
               at.store(&places[start.flat], map([](Peak one) { return one.place; }, peaks));
             });
  });
}

}  // namespace

NEARLIGHT_ENTRY_WITH_SCRATCH(solve)
