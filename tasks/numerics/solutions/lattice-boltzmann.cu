// A thread pulls a cell's 19 populations from its neighbours.
#include "kit/gpu/map.cuh"

using namespace nearlight::kit;

namespace {

constexpr int kVelocities = 19;

// The steps in {-1, 0, 1}^3 that have a zero, in order. Each list has the bits of those with 1, or with -1.
__device__ int step_of(int velocity, int axis) {
  const Pack<unsigned, 3> up{{0x7C000, 0x43810, 0x22488}};
  const Pack<unsigned, 3> down{{0x0001F, 0x040E1, 0x08922}};
  return static_cast<int>((up[axis] >> velocity) & 1U) - static_cast<int>((down[axis] >> velocity) & 1U);
}

// The sum of the values' components, without products by zero.
__device__ float along(float sum, int step, float value) {
  if (step == 0) return sum;
  return step > 0 ? sum + value : sum - value;
}

void solve(Call& call) {
  const auto populations = call.input<float, 4>(0);
  const float rate = float_input(call, 1);
  const auto collided = call.output<float, 4>(0);
  const Pack<int, 3> sides{{extent(collided, 1), extent(collided, 2), extent(collided, 3)}};
  const Index cells = collided.strides[0];
  for_packs<1>(call, {collided.shape[1], collided.shape[2], collided.shape[3]}, [=] __device__(Spot<1> at) {
    const Pack<int, 3> own{{at.outer, at.middle, at.column}};
    const auto source = [&](int velocity) {
      int cell = 0;
#pragma unroll
      for (int axis = 0; axis < 3; ++axis) {
        const int step = step_of(velocity, axis);
        int place = own[axis] - step;
        if (step > 0 && place < 0) place = sides[axis] - 1;
        if (step < 0 && place == sides[axis]) place = 0;
        cell = (cell * sides[axis]) + place;
      }
      return cell;
    };
    const auto arrived = pack_of<kVelocities>(
        [&](int velocity) { return populations[(velocity * cells) + source(velocity)]; });
    const float density = sum_of(arrived);
    const auto flow = pack_of<3>([&](int axis) {
      float momentum = 0;
#pragma unroll
      for (int velocity = 0; velocity < kVelocities; ++velocity)
        momentum = along(momentum, step_of(velocity, axis), arrived[velocity]);
      return momentum * ptx::reciprocal(density);
    });
    const float still = 1 - (1.5F * sum_of(flow * flow));
#pragma unroll
    for (int velocity = 0; velocity < kVelocities; ++velocity) {
      const auto steps = pack_of<3>([&](int axis) { return step_of(velocity, axis); });
      const float speed = along(along(along(0, steps[0], flow[0]), steps[1], flow[1]), steps[2], flow[2]);
      const Floats<3> weights{{1.0F / 3, 1.0F / 18, 1.0F / 36}};
      const float settled =
          weights[sum_of(steps * steps)] * density * (still + (speed * (3 + (4.5F * speed))));
      collided[(velocity * cells) + source(kVelocities / 2)] =
          arrived[velocity] + (rate * (settled - arrived[velocity]));
    }
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
