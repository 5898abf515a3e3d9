#include <vector>

#include "kit/library.hpp"

using namespace nearlight::kit;

static void solve(Call& call) {
  std::vector<nearlight::TensorView> pieces;
  for (int number = 0; number < call.input_count(); ++number) {
    const nearlight::TensorView gradient = input_view(call, number);
    pieces.push_back(reshaped(gradient, {gradient.elements()}));
  }
  concatenate(output_view(call, 0), pieces, 0, stream_of(call));
}

NEARLIGHT_ENTRY(solve)
