#include "kit/library.hpp"

using namespace nearlight::kit;

static void solve(Call& call) {
  const nearlight::TensorView fault = unread_fault(call);
  if (call.only_sizes()) return;
  const nearlight::TensorView cache = output_view(call, 0);
  const nearlight::Dims& shape = cache.shape;
  const auto by_slot = reshaped(cache, {2, shape[1] * shape[2], shape[3], shape[4]}).permuted({1, 0, 2, 3});
  copy_rows(by_slot, input_view(call, 0), {.to = input_view(call, 1)}, fault, stream_of(call));
}

NEARLIGHT_ENTRY_WITH_SCRATCH(solve)
