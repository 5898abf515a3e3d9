#include "kit/gpu/map.cuh"

using namespace nearlight::kit;

namespace {

using Vector = Floats<3>;

__device__ Vector vector_at(const float* first) { return {{first[0], first[1], first[2]}}; }

void solve(Call& call) {
  const auto means = call.input<float, 2>(0);
  const auto scales = call.input<float, 2>(1);
  const auto quaternions = call.input<float, 2>(2);
  const float* const pose = call.input<float, 2>(3).data;
  const float focal = float_input(call, 4);
  const float near = float_input(call, 5);
  const auto centres = call.output<float, 2>(0);
  const auto depths = call.output<float, 1>(1);
  const auto conics = call.output<float, 2>(2);
  const auto radii = call.output<float, 1>(3);
  for_items(call, depths.size(), [=] __device__(int splat) {
    const Vector mean = vector_at(&means(splat, 0));
    const Vector extents = vector_at(&scales(splat, 0));
    const Floats<4> given = load<4>(&quaternions(splat, 0));
    const auto camera = pack_of<3>([&](int row) { return load<4>(pose + (4 * row)); });
    const auto axes = map([](Floats<4> row) { return vector_at(row.values); }, camera);
    const Vector seen = pack_of<3>([&](int row) { return sum_of(mean * axes[row]) + camera[row][3]; });
    const float inverse = ptx::reciprocal(seen[2]);
    const Floats<2> slopes{{seen[0] * inverse, seen[1] * inverse}};
    const Floats<4> turn = given * rsqrtf(sum_of(given * given));
    const Vector axis = vector_at(turn.values + 1) * -1.0F;
    const auto rows = pack_of<2>([&](int at) {
      const Vector row = (axes[at] - (axes[2] * clamped(slopes[at], -1.0F, 1.0F))) * (focal * inverse);
      const Vector twice = cross(axis, row) * 2.0F;
      return (row + (twice * turn[0]) + cross(axis, twice)) * extents;
    });
    const float a = sum_of(rows[0] * rows[0]) + 0.3F;
    const float b = sum_of(rows[0] * rows[1]);
    const float c = sum_of(rows[1] * rows[1]) + 0.3F;
    const Vector conic = Vector{{c, -b, a}} * ptx::reciprocal((a * c) - (b * b));
    const float radius = 3 * ptx::root(((a + c) / 2) + ptx::root(((a - c) * (a - c) / 4) + (b * b)));
    const auto if_seen = [&](float value) { return seen[2] > near ? value : 0; };
    store(&centres(splat, 0), map(if_seen, slopes * focal));
    depths[splat] = if_seen(seen[2]);
    for (int at = 0; at < 3; ++at) conics[(Index{splat} * 3) + at] = if_seen(conic[at]);
    radii[splat] = if_seen(radius);
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
