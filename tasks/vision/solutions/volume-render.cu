#include "kit/gpu/segment.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto densities = call.input<float, 1>(0);
  const auto steps = call.input<float, 1>(1);
  const auto colours = call.input<float, 2>(2);
  const auto pixels = call.output<float, 2>(0);
  const auto opacities = call.output<float, 1>(1);
  const auto weights = call.output<float, 1>(2);
  for_segments(call, call.input<int, 1>(3), 2 * steps.size(), [=] __device__(Segment ray) {
    const auto sample_at = [&](int sample) {
      if (sample >= ray.end) return Floats<5>{};
      const float* const colour = &colours[Index{sample} * 3];
      return Floats<5>{{colour[0], colour[1], colour[2], densities[sample], steps[sample]}};
    };
    Floats<4> sums{};
    float passed = 0;
    Floats<5> next = sample_at(ray.begin + ray.lanes.lane);
    for (int first = ray.begin; first < ray.end; first += ray.lanes.size) {
      const int sample = first + ray.lanes.lane;
      const Floats<5> own = next;
      next = sample_at(sample + ray.lanes.size);
      const float thickness = own[3] * own[4];
      const Prefix<float> prefix = ray.lanes.prefix(thickness);
      const float weight = quick_exp(-(passed + prefix.before)) * -expm1f(-thickness);
      if (sample < ray.end) weights[sample] = weight;
      sums = sums + (Floats<4>{{own[0], own[1], own[2], 1}} * weight);
      passed += prefix.total;
    }
    sums = ray.lanes.total(sums);
    if (ray.lanes.lane != 0) return;
    for (int colour = 0; colour < 3; ++colour) pixels(ray.index, colour) = sums[colour];
    opacities[ray.index] = sums[3];
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
