#include <algorithm>
#include <numeric>
#include <vector>

#include "kit/library.hpp"

using namespace nearlight;
using namespace nearlight::kit;

/// The same memory, with the middle axis as those that it stands for.
static TensorView unfolded(const TensorView& folded, Index base) {
  std::vector<Index> shape{folded.shape[0], folded.shape[1]};
  for (Index rest = folded.shape[2]; rest > 1 && base > 1; rest /= base) shape.push_back(base);
  shape.insert(shape.end(), {folded.shape[3], folded.shape[4]});
  return TensorView::row_major(folded.data, folded.dtype, folded.device, Dims(shape));
}

static void solve(Call& call) {
  const auto base = call.scalar<std::int64_t>(1);
  const TensorView x = unfolded(input_view(call, 0), base);
  std::vector<Index> order(x.rank());
  std::iota(order.begin(), order.end(), 0);
  std::reverse(order.begin() + 1, order.end() - 1);
  permute(unfolded(output_view(call, 0), base), x, Dims(order), stream_of(call));
}

NEARLIGHT_ENTRY(solve)
