#include "ops/convnext/cpu/gemm.hpp"

#include <cblas.h>

#include "ops/convnext/cpu/panels.hpp"

namespace nearlight::convnext::cpu {
namespace {

void compute(const PanelProduct& product) {
  if (!multiply_by_panels(product)) multiply_with_blas(product);
}

}  // namespace

void multiply_with_blas(const PanelProduct& product) {
  const auto& [left, right, result, transposes_left, transposes_right, start] = product;
  for (std::int64_t row = 0; start.data != nullptr && start.data != result.data && row < result.rows; ++row)
    std::copy_n(start.row(row), result.columns, result.row(row));
  const auto narrow = [](std::int64_t value) { return static_cast<blasint>(value); };
  const auto way = [](bool transposes) { return transposes ? CblasTrans : CblasNoTrans; };
  cblas_sgemm(CblasRowMajor, way(transposes_left), way(transposes_right), narrow(result.rows),
              narrow(result.columns), narrow(transposes_right ? right.columns : right.rows), 1.0F, left.data,
              narrow(left.stride), right.data, narrow(right.stride), start.data == nullptr ? 0.0F : 1.0F,
              result.data, narrow(result.stride));
}

void multiply(Matrix<const float> a, Matrix<const float> b, Matrix<float> product) {
  compute({.left = a, .right = b, .result = product});
}

void apply_layer(Matrix<const float> a, Matrix<const float> weight, const float* bias, Matrix<float> result) {
  const Matrix<const float> biases{bias, result.rows, result.columns, 0};
  compute({.left = a,
           .right = weight,
           .result = result,
           .transposes_right = true,
           .start = bias == nullptr ? result : biases});
}

void add_transposed_product(Matrix<const float> a, Matrix<const float> b, Matrix<float> sum, bool first) {
  compute({.left = a,
           .right = b,
           .result = sum,
           .transposes_left = true,
           .start = first ? Matrix<float>{} : sum});
}

}  // namespace nearlight::convnext::cpu
