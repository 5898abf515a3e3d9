#include "kit/library.hpp"

using namespace nearlight::kit;

static void solve(Call& call) {
  const nearlight::TensorView fault = unread_fault(call);
  if (call.only_sizes()) return;
  sum_rows(output_view(call, 0), input_view(call, 0), input_view(call, 1), input_view(call, 2), fault,
           stream_of(call));
}

NEARLIGHT_ENTRY_WITH_SCRATCH(solve)
