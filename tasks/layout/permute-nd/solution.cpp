#include "kit/library.hpp"

using namespace nearlight::kit;

static void solve(Call& call) {
  permute(output_view(call, 0), input_view(call, 0), {0, 2, 4, 1, 3, 5}, stream_of(call));
}

NEARLIGHT_ENTRY(solve)
