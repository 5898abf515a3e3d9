#include "ops/convnext/cpu/gemm.hpp"

#include <cblas.h>

namespace nearlight::convnext::cpu {
namespace {

void sgemm(CBLAS_TRANSPOSE transpose_a, Matrix<const float> a, CBLAS_TRANSPOSE transpose_b,
           Matrix<const float> b, float beta, Matrix<float> c) {
  const auto narrow = [](std::int64_t value) { return static_cast<blasint>(value); };
  const std::int64_t depth = transpose_b == CblasNoTrans ? b.rows : b.columns;
  cblas_sgemm(CblasRowMajor, transpose_a, transpose_b, narrow(c.rows), narrow(c.columns), narrow(depth), 1.0F,
              a.data, narrow(a.stride), b.data, narrow(b.stride), beta, c.data, narrow(c.stride));
}

}  // namespace

void multiply(Matrix<const float> a, Matrix<const float> b, Matrix<float> product) {
  sgemm(CblasNoTrans, a, CblasNoTrans, b, 0.0F, product);
}

void apply_layer(Matrix<const float> a, Matrix<const float> weight, const float* bias, Matrix<float> result) {
  // OpenBLAS would otherwise take a pass of its own to clear the result.
  for (std::int64_t row = 0; row < result.rows; ++row) std::copy_n(bias, result.columns, result.row(row));
  sgemm(CblasNoTrans, a, CblasTrans, weight, 1.0F, result);
}

void add_transposed_product(Matrix<const float> a, Matrix<const float> b, Matrix<float> sum, bool first) {
  sgemm(CblasTrans, a, CblasNoTrans, b, first ? 0.0F : 1.0F, sum);
}

}  // namespace nearlight::convnext::cpu
