// An eigenvalue of diag(d) + ρ z zᵀ, as a root of f(λ) = 1/ρ + Σ z² / (d − λ).
//
// One root lies between any two poles d, and one above the last. It is found as an offset from the nearer
// pole, so that its distance to every pole has all its digits. A step solves a model with two poles, which
// has f's value and slope (Ren-Cang Li's "middle way" and "fixed weight"). Bisection bounds the steps.
#pragma once

#include "ops/linalg/small/scalar.cuh"

namespace nearlight::linalg::medium {

inline constexpr double kRoundoff = 0x1p-53;

struct alignas(16) Pole {
  double place;   ///< d
  double weight;  ///< z
};

struct alignas(16) Root {
  double origin;
  double offset;

  [[nodiscard]] __device__ double distance_to(double place) const { return (place - origin) - offset; }
};

/// The poles ascend strictly, ‖z‖ is at most 1, ρ is positive, and no weight is negligible.
struct SecularEquation {
  const Pole* poles;
  int count;
  double rho;

  [[nodiscard]] __device__ Root root(int index) const {
    constexpr int kStepsOfTheModel = 12;  // after which every other one bisects
    constexpr int kMostSteps = 150;       // by when bisection has used up all digits
    const bool is_last = index == count - 1;
    const int upper_pole = is_last ? index : index + 1;
    // To the model's other pole. From here on, lengths point from the origin to the root.
    const double gap = !is_last     ? poles[index + 1].place - poles[index].place
                       : index == 0 ? -1
                                    : poles[index - 1].place - poles[index].place;
    const double inverse_rho = small::reciprocal(rho);
    Pole origin = poles[index];
    double direction = 1;
    double length = is_last ? rho : gap / 2;
    double shortest = 0;
    double longest = length * (1 + 8 * count * kRoundoff);
    double last_value = 0;
    bool fixes_weight = true;
#pragma unroll 1
    for (int step = 0; step < kMostSteps; ++step) {
      const auto [lower, upper] = sums_at({origin.place, direction * length}, upper_pole);
      double value = inverse_rho + lower.value + upper.value;
      if (fabs(value) <= 16 * kRoundoff * (inverse_rho + fabs(lower.value) + fabs(upper.value))) break;
      if (step == 0) {
        if (value < 0 && !is_last) {
          origin = poles[upper_pole];
          direction = -1;
        }
        shortest = small::square(origin.weight) / (2 * inverse_rho + (is_last ? 0 : 4 / gap));
      }
      value *= direction;
      (value < 0 ? shortest : longest) = length;
      if (value * last_value > 0 && 10 * fabs(value) > fabs(last_value)) fixes_weight = !fixes_weight;
      last_value = value;

      const bool is_upper = is_last || direction < 0;
      const double near_slope = is_upper ? upper.slope : lower.slope;
      const double own_slope = fixes_weight ? small::square(origin.weight / length) : near_slope;
      const double other_slope = (is_upper ? lower.slope : upper.slope) + fmax(near_slope - own_slope, 0.0);
      double next = root_of_model(length, gap, value, own_slope, other_slope);
      if (fmin(fabs(next - length), longest - shortest) <= 4 * kRoundoff * length) break;
      if (!(shortest < next && next < longest) || (step >= kStepsOfTheModel && step % 2 == 0))
        next = sqrt(shortest * longest);
      length = next;
    }
    return {origin.place, direction * length};
  }

 private:
  struct Sums {
    double value;
    double slope;
  };

  struct Sides {
    Sums lower;
    Sums upper;
  };

  [[nodiscard]] __device__ Sides sums_at(Root guess, int upper_pole) const {
    Sides sides{};
#pragma unroll 4
    for (int i = 0; i < count; ++i) {
      const Pole pole = poles[i];
      const double ratio = pole.weight * small::reciprocal(guess.distance_to(pole.place));
      const double lower = i < upper_pole ? ratio : 0;
      const double upper = i < upper_pole ? 0 : ratio;
      sides.lower = {fma(lower, pole.weight, sides.lower.value), fma(lower, lower, sides.lower.slope)};
      sides.upper = {fma(upper, pole.weight, sides.upper.value), fma(upper, upper, sides.upper.slope)};
    }
    return sides;
  }

  /// The model c − s / t + S / (gap − t) has this value at t = `length`, and its poles these slopes. Its
  /// roots are those of c t² − a t + s · gap.
  static __device__ double root_of_model(double length, double gap, double value, double own_slope,
                                         double other_slope) {
    const double own = own_slope * length * length;
    const double other_term = other_slope * (gap - length);
    const double rest = value + own_slope * length;
    const double a = rest * gap - other_term * length + own;
    const double root =
        copysign(sqrt(small::square(a - 2 * own) + 4 * own * other_term * (gap - length)), gap);
    const bool agree = (a > 0) == (gap > 0);
    return (agree ? 2 * own * gap : a - root) / (agree ? a + root : 2 * (rest - other_term));
  }
};

}  // namespace nearlight::linalg::medium
