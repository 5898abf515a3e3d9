// Degree 2 is a traceless symmetric matrix, in the basis xy, yz, z^2, xz, x^2 - y^2. A thread has one
// channel.
#include "kit/gpu/map.cuh"

using namespace nearlight::kit;

namespace {

using Vector = Floats<3>;
using Square = Pack<Vector, 3>;

constexpr float kRootOfHalf = 0.70710678119F;
constexpr float kRootOfThird = 0.57735026919F;

__device__ Square square_of(Floats<5> y) {
  const Floats<5> c = y * kRootOfHalf;
  const float zz = c[2] * kRootOfThird;
  return {{{{c[4] - zz, c[0], c[3]}}, {{c[0], -c[4] - zz, c[1]}}, {{c[3], c[1], 2 * zz}}}};
}

__device__ Floats<5> components_of(Square a) {
  return Floats<5>{{a[0][1] + a[1][0], a[1][2] + a[2][1], ((2 * a[2][2]) - a[0][0] - a[1][1]) * kRootOfThird,
                    a[0][2] + a[2][0], a[0][0] - a[1][1]}} *
         kRootOfHalf;
}

void solve(Call& call) {
  const auto features = call.input<float, 3>(0);
  const auto harmonics = call.input<float, 2>(1);
  const auto weights = call.input<float, 3>(2);
  const auto messages = call.output<float, 3>(0);
  const int channels = extent(features, 2);
  for_packs<1>(call, {1, features.shape[0], channels}, [=] __device__(Spot<1> at) {
    const Index edge = at.middle;
    const auto x = pack_of<4>([&](int row) { return features[(((edge * 4) + row) * channels) + at.column]; });
    const auto w = pack_of<9>([&](int row) { return weights[(((edge * 9) + row) * channels) + at.column]; });
    const auto y = pack_of<9>([&](int row) { return harmonics[(edge * 9) + row]; });
    const Vector v{{x[1], x[2], x[3]}};
    const Vector y1{{y[1], y[2], y[3]}};
    const Floats<5> y2{{y[4], y[5], y[6], y[7], y[8]}};
    float* next = &messages[(edge * 29 * channels) + at.column];
    const auto write = [&](auto path) {
#pragma unroll
      for (const float value : path.values) {
        *next = value;
        next += channels;
      }
    };
    write(Floats<1>{{x[0] * y[0] * w[0]}});
    write(y1 * (x[0] * w[1]));
    write(y2 * (x[0] * w[2]));
    write(v * (y[0] * w[3]));
    write(Floats<1>{{sum_of(v * y1) * kRootOfThird * w[4]}});
    write(cross(v, y1) * (kRootOfHalf * w[5]));
    write(components_of(map([&](float one) { return y1 * one; }, v)) * w[6]);
    write(map([&](Vector row) { return sum_of(row * v); }, square_of(y2)) * (0.77459666924F * w[7]));
    write(components_of(map([&](Vector row) { return cross(v, row); }, square_of(y2))) *
          (0.81649658093F * w[8]));
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
