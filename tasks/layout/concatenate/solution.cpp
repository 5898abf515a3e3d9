#include "kit/library.hpp"

using namespace nearlight::kit;

static void solve(Call& call) {
  const std::array pieces{input_view(call, 0), input_view(call, 1), input_view(call, 2)};
  concatenate(output_view(call, 0), pieces, 1, stream_of(call));
}

NEARLIGHT_ENTRY(solve)
