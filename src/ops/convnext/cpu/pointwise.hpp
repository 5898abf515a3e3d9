// The steps between the products, each on one token's row or a block of it.
#pragma once

#include <cstdint>

#include "nearlight/convnext.hpp"

namespace nearlight::convnext::cpu {

/// Turns a row of u into x̂, writes x̂·weight + bias to `affine`, and returns r.
float apply_norm(Norm norm, const float* weight, const float* bias, float eps, float* row, float* affine,
                 std::int64_t count);

/// sums += A².
void add_squares(const float* a, double* sums, std::int64_t count);

/// scale_sums += grad·input and shift_sums += grad: a token's share in an affine step's gradients.
void add_affine_gradients(const float* grad, const float* input, double* scale_sums, double* shift_sums,
                          std::int64_t count);

/// result = input·scales + shifts. It may be the input.
void apply_affine(const float* input, const float* scales, const float* shifts, float* result,
                  std::int64_t count);

/// Turns D into dZ = (D·κ + A·q)·slope, and adds that to `sums`.
void form_expanded_gradient(const float* a, const float* slope, const float* kappa, const float* q, float* d,
                            double* sums, std::int64_t count);

/// Turns a row of dZ W1 into du.
void norm_backward(Norm norm, const float* normalized, const float* weight, float rstd, float* row,
                   std::int64_t count);

}  // namespace nearlight::convnext::cpu
