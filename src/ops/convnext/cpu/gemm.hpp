#pragma once

#include <cstdint>

#include "ops/convnext/cpu/range.hpp"

namespace nearlight::convnext::cpu {

/// A row-major matrix inside a larger one.
template <class Float>
struct Matrix {
  Float* data = nullptr;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t stride = 0;

  [[nodiscard]] Float* row(std::int64_t index) const { return data + index * stride; }
  operator Matrix<const Float>() const { return {data, rows, columns, stride}; }
};

template <class Float>
Matrix<Float> part_of(Float* matrix, std::int64_t stride, Range rows, Range columns) {
  return {matrix + rows.begin * stride + columns.begin, rows.size(), columns.size(), stride};
}

/// product = a·b.
void multiply(Matrix<const float> a, Matrix<const float> b, Matrix<float> product);

/// result = a·weightᵀ, plus `bias` in every row. Without a bias, it adds to the result.
void apply_layer(Matrix<const float> a, Matrix<const float> weight, const float* bias, Matrix<float> result);

/// sum = aᵀ·b if `first`, else sum += aᵀ·b.
void add_transposed_product(Matrix<const float> a, Matrix<const float> b, Matrix<float> sum, bool first);

}  // namespace nearlight::convnext::cpu
