#include "kit/gpu/map.cuh"

using namespace nearlight::kit;

namespace {

// Equal coordinates share the gradient.
__device__ float blend(float outside, float inside, float depth) {
  if (depth == 0) return (outside + inside) / 2;
  return depth > 0 ? inside : outside;
}

void solve(Call& call) {
  const auto boxes = call.input<float, 3>(0);
  const auto targets = call.input<float, 3>(1);
  const auto loss = call.output<float, 1>(0);
  const auto gradient = call.output<float, 3>(1);
  for_items(call, loss.size(), [=] __device__(int box) {
    const Floats<4> a = load<4>(&boxes(box, 0, 0));
    const Floats<4> b = load<4>(&targets(box, 0, 0));
    const auto size = pack_of<2>([&](int axis) { return a[axis + 2] - a[axis]; });
    const auto inner =
        relu(pack_of<2>([&](int axis) { return fminf(a[axis + 2], b[axis + 2]) - fmaxf(a[axis], b[axis]); }));
    const auto outer =
        pack_of<2>([&](int axis) { return fmaxf(a[axis + 2], b[axis + 2]) - fminf(a[axis], b[axis]); });
    const float overlap = inner[0] * inner[1];
    const float covered = (size[0] * size[1]) + ((b[2] - b[0]) * (b[3] - b[1])) - overlap;
    const float per_union = ptx::reciprocal(covered);
    const float per_hull = ptx::reciprocal(outer[0] * outer[1]);
    const float dunion = (overlap * per_union * per_union) - per_hull;
    loss[box] = 2 - (overlap * per_union) - (covered * per_hull);
    store(&gradient(box, 0, 0), pack_of<4>([&](int corner) {
      const int axis = corner % 2;
      const float dinner = inner[axis] > 0 ? -(per_union + dunion) * inner[1 - axis] : 0;
      const float douter = covered * per_hull * per_hull * outer[1 - axis];
      const float outward = corner < 2 ? -1 : 1;
      return outward * ((dunion * size[1 - axis]) + blend(douter, dinner, outward * (b[corner] - a[corner])));
    }));
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
