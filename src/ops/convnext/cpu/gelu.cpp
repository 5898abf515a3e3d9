// Both forms are z·Φ(z), with Φ the normal distribution or a logistic stand-in. They are written without
// branches or library calls so that they vectorise, and through Φ(−|z|) so that the tail keeps its digits.
#include "ops/convnext/cpu/gelu.hpp"

#include <bit>
#include <cmath>

#include "ops/convnext/cpu/simd.hpp"

namespace nearlight::convnext::cpu {
namespace {

struct Distribution {
  float cumulative;
  float density;
};

// The coefficients run from the highest power down.
template <class... Floats>
NEARLIGHT_INLINE float polynomial(float x, float sum, Floats... coefficients) {
  ((sum = sum * x + coefficients), ...);
  return sum;
}

// eˣ for x ≤ 0. It gives 0 well before subnormal numbers, which would slow the products down.
NEARLIGHT_INLINE float decay(float x) {
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
  const float shifted = x * 1.44269504F + kRounder;
  const float twos = shifted - kRounder;
  const float rest = (x - twos * 0.693359375F) + twos * 2.12194440e-4F;  // ln 2 in two parts
  const float power = std::bit_cast<float>((std::bit_cast<std::uint32_t>(shifted) + 127U) << 23U);
  const float series =
      polynomial(rest, 1.0F / 5040, 1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F);
  return x < -60.0F ? 0.0F : series * power;
}

NEARLIGHT_INLINE Distribution normal(float z) {
  const float bell = decay(-0.5F * z * z);
  const float t = 1.0F / (1.0F + 0.25F * std::fabs(z));
  // A least-squares fit of Φ(−|z|) / (bell·t), in relative error, for |z| up to 13.
  const float tail = bell * t *
                     polynomial(t, 0.0273463149F, -0.160762399F, 0.312725812F, -0.225033164F, 0.215286821F,
                                0.0270371977F, 0.10529609F, 0.0982920602F, 0.099811241F);
  return {z < 0 ? tail : 1.0F - tail, 0.398942280F * bell};
}

// (1 + tanh u) / 2 is the logistic function of 2u.
NEARLIGHT_INLINE Distribution logistic(float z) {
  constexpr float kLinear = 1.59576912F;  // 2·√(2/π)
  constexpr float kCubic = kLinear * 0.044715F;
  const float odds = decay(-std::fabs(z) * (kLinear + kCubic * z * z));
  const float head = 1.0F / (1.0F + odds);
  const float tail = odds * head;
  return {z < 0 ? tail : head, tail * head * (kLinear + 3 * kCubic * z * z)};
}

template <Gelu kForm, bool kWithSlope>
NEARLIGHT_INLINE void apply(const float* z, float* value, float* slope, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    const float at = z[i];
    const Distribution phi = kForm == Gelu::erf ? normal(at) : logistic(at);
    value[i] = at * phi.cumulative;
    if constexpr (kWithSlope) slope[i] = phi.cumulative + at * phi.density;
  }
}

NEARLIGHT_VECTORISED void run(Gelu form, const float* z, float* value, float* slope, std::int64_t count) {
  if (form == Gelu::erf) {
    slope == nullptr ? apply<Gelu::erf, false>(z, value, slope, count)
                     : apply<Gelu::erf, true>(z, value, slope, count);
  } else {
    slope == nullptr ? apply<Gelu::tanh, false>(z, value, slope, count)
                     : apply<Gelu::tanh, true>(z, value, slope, count);
  }
}

}  // namespace

void gelu(Gelu form, const float* z, float* value, std::int64_t count) {
  run(form, z, value, nullptr, count);
}

void gelu_with_slope(Gelu form, const float* z, float* value, float* slope, std::int64_t count) {
  run(form, z, value, slope, count);
}

}  // namespace nearlight::convnext::cpu
