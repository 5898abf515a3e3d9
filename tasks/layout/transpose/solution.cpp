#include "kit/library.hpp"

using namespace nearlight::kit;

static void solve(Call& call) { permute(output_view(call, 0), input_view(call, 0), {1, 0}, stream_of(call)); }

NEARLIGHT_ENTRY(solve)
