// Few places hold the last token, and only there is the match followed back.
#include "kit/gpu/row.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto history = call.input<int, 2>(0);
  const auto lengths = call.input<int, 1>(1);
  const int longest = int_input(call, 2);
  const auto proposed = call.output<int, 2>(0);
  const auto counts = call.output<int, 1>(1);
  const int most = extent(proposed, 1);
  for_rows<4>(call, history.shape[0], history.shape[1], 4, [=] __device__(Row<4> & row) {
    const int* const text = row.of(history);
    const int end = lengths[row.index] - 1;
    row.narrow_to(0, end);
    const auto earlier = row.keep(text, -1);
    const int last = text[end];
    const FirstLargest best = row.reduce([&](auto at) {
      FirstLargest found;
      const auto is_last =
          map([&](int token, int column) { return token == last ? 1 << (column - at.column) : 0; },
              earlier(at), at.columns());
      for (int hits = sum_of(is_last); hits != 0; hits &= hits - 1) {
        const int place = at.column + __ffs(hits) - 1;
        int size = 1;
        while (size < longest && size <= place && text[place - size] == text[end - size]) ++size;
        found = joined(found, {static_cast<float>(size), place + 1});
      }
      return found;
    });
    const int count = best.value > 0 ? min(most, end + 1 - best.place) : 0;
    if (row.leads()) counts[row.index] = count;
    for (int at = row.rank(); at < most; at += row.size())
      proposed(row.index, at) = at < count ? text[best.place + at] : -1;
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
