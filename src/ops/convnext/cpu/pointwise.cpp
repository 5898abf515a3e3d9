#include "ops/convnext/cpu/pointwise.hpp"

#include <cmath>

#include "ops/convnext/cpu/simd.hpp"
#include "ops/convnext/norms.hpp"

namespace nearlight::convnext::cpu {
namespace {

// Sums have lanes of their own, since a compiler's reduction may add in an order that follows the row's
// address.
constexpr int kPartialSums = 8;

template <class Term>
NEARLIGHT_INLINE double mean_of(const float* row, std::int64_t count, const Term& term) {
  double sums[kPartialSums] = {};
  for (std::int64_t first = 0; first < count; first += kPartialSums) {
#pragma omp simd
    for (int lane = 0; lane < kPartialSums; ++lane) sums[lane] += term(row[first + lane]);
  }
  double sum = 0;
  for (const double part : sums) sum += part;
  return sum / static_cast<double>(count);
}

NEARLIGHT_VECTORISED float standardize(Norm norm, const float* weight, const float* bias, float eps,
                                       float* row, float* affine, std::int64_t count) {
  const double mean = mean_of(row, count, [](double u) { return u; });
  const double variance = mean_of(row, count, [mean](double u) { return (u - mean) * (u - mean); });
  const double rstd = 1 / std::sqrt(spread_of(norm, static_cast<int>(count), mean, variance) + eps);
  const double centre = norm == Norm::layer ? mean : 0;
#pragma omp simd
  for (std::int64_t c = 0; c < count; ++c) {
    row[c] = static_cast<float>((row[c] - centre) * rstd);
    affine[c] = row[c] * weight[c] + bias[c];
  }
  return static_cast<float>(rstd);
}

NEARLIGHT_VECTORISED void square(const float* a, double* sums, std::int64_t count) {
#pragma omp simd
  for (std::int64_t k = 0; k < count; ++k) sums[k] += static_cast<double>(a[k]) * a[k];
}

NEARLIGHT_VECTORISED void add_both(const float* grad, const float* input, double* scale_sums,
                                   double* shift_sums, std::int64_t count) {
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) {
    scale_sums[i] += grad[i] * input[i];
    shift_sums[i] += grad[i];
  }
}

NEARLIGHT_VECTORISED void scale_row(const float* input, const float* scales, const float* shifts,
                                    float* result, std::int64_t count) {
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) result[i] = input[i] * scales[i] + shifts[i];
}

NEARLIGHT_VECTORISED void form(const float* a, const float* slope, const float* kappa, const float* q,
                               float* d, double* sums, std::int64_t count) {
#pragma omp simd
  for (std::int64_t k = 0; k < count; ++k) {
    d[k] = (d[k] * kappa[k] + a[k] * q[k]) * slope[k];
    sums[k] += d[k];
  }
}

NEARLIGHT_VECTORISED void normalize(Norm norm, const float* normalized, const float* weight, float rstd,
                                    float* row, std::int64_t count) {
  float sums[kPartialSums] = {};
  float dots[kPartialSums] = {};
  for (std::int64_t first = 0; first < count; first += kPartialSums) {
#pragma omp simd
    for (int lane = 0; lane < kPartialSums; ++lane) {
      const float e = row[first + lane] * weight[first + lane];
      sums[lane] += e;
      dots[lane] += e * normalized[first + lane];
    }
  }
  float mean = 0;
  float projection = 0;
  for (int lane = 0; lane < kPartialSums; ++lane) {
    mean += sums[lane];
    projection += dots[lane];
  }
  mean /= static_cast<float>(count);
  projection /= static_cast<float>(count);
  NormStep step{.shift = mean, .slope = projection};
  if (norm != Norm::layer) {
    const auto mean_normalized = static_cast<float>(mean_of(normalized, count, [](double x) { return x; }));
    step = uncentred_norm_step(norm, static_cast<int>(count), mean_normalized, projection);
  }
#pragma omp simd
  for (std::int64_t c = 0; c < count; ++c) {
    row[c] = rstd * (row[c] * weight[c] - step.shift - normalized[c] * step.slope);
  }
}

}  // namespace

float apply_norm(Norm norm, const float* weight, const float* bias, float eps, float* row, float* affine,
                 std::int64_t count) {
  return standardize(norm, weight, bias, eps, row, affine, count);
}

void add_squares(const float* a, double* sums, std::int64_t count) { square(a, sums, count); }

void add_affine_gradients(const float* grad, const float* input, double* scale_sums, double* shift_sums,
                          std::int64_t count) {
  add_both(grad, input, scale_sums, shift_sums, count);
}

void apply_affine(const float* input, const float* scales, const float* shifts, float* result,
                  std::int64_t count) {
  scale_row(input, scales, shifts, result, count);
}

void form_expanded_gradient(const float* a, const float* slope, const float* kappa, const float* q, float* d,
                            double* sums, std::int64_t count) {
  form(a, slope, kappa, q, d, sums, count);
}

void norm_backward(Norm norm, const float* normalized, const float* weight, float rstd, float* row,
                   std::int64_t count) {
  normalize(norm, normalized, weight, rstd, row, count);
}

}  // namespace nearlight::convnext::cpu
