#include "kit/library.hpp"

using namespace nearlight::kit;
using nearlight::TensorView;

static void solve(Call& call) {
  const TensorView images = input_view(call, 0);
  const Index height = images.shape[1];
  const Index width = images.shape[2];
  const Index up = call.scalar<Index>(1) % height;
  const Index left = call.scalar<Index>(1) % width;
  // Each line is its two parts, swapped.
  const auto move_lines = [&](Index to, Index from, Index count) {
    const TensorView lines = narrowed(images, 1, from, count);
    const std::array parts{narrowed(lines, 2, left, width - left), narrowed(lines, 2, 0, left)};
    concatenate(narrowed(output_view(call, 0), 1, to, count), parts, 2, stream_of(call));
  };
  move_lines(0, up, height - up);
  move_lines(height - up, 0, up);
}

NEARLIGHT_ENTRY(solve)
