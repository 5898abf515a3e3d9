#include "kit/library.hpp"

using namespace nearlight::kit;

static void solve(Call& call) {
  const nearlight::TensorView fault = unread_fault(call);
  if (call.only_sizes()) return;
  const nearlight::TensorView cache = input_view(call, 0);
  const nearlight::TensorView pages = input_view(call, 1);
  const Index count = pages.elements();
  const Index page = cache.shape[2] * cache.shape[3] * cache.shape[4];
  copy_rows(reshaped(output_view(call, 0), {2, count, page}).permuted({1, 0, 2}),
            reshaped(cache, {2, cache.shape[1], page}).permuted({1, 0, 2}),
            {.from = reshaped(pages, {count})}, fault, stream_of(call));
}

NEARLIGHT_ENTRY_WITH_SCRATCH(solve)
