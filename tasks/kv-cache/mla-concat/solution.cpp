#include "kit/library.hpp"

using namespace nearlight::kit;

static void solve(Call& call) {
  const nearlight::TensorView content = input_view(call, 0);
  nearlight::TensorView rotary = input_view(call, 1);
  rotary.shape = {rotary.shape[0], content.shape[1], rotary.shape[1]};
  rotary.strides = {rotary.strides[0], 0, rotary.strides[1]};
  concatenate(output_view(call, 0), std::array{content, rotary}, 2, stream_of(call));
}

NEARLIGHT_ENTRY(solve)
