#include <algorithm>

#include "core/half.hpp"
#include "ops/downsampling/steps.hpp"

namespace nearlight::downsampling::cpu {
namespace {

struct Numbers {
  static float load(const void* data, DType dtype, std::int64_t at) {
    if (dtype == DType::f32) return static_cast<const float*>(data)[at];
    const std::uint16_t bits = static_cast<const std::uint16_t*>(data)[at];
    return dtype == DType::bf16 ? widen_bfloat16(bits) : widen_float16(bits);
  }

  static float load(const Strided& from, std::int64_t at) { return load(from.data, from.dtype, at); }

  static void store(const Strided& to, std::int64_t at, float value) {
    if (to.dtype == DType::f32) {
      static_cast<float*>(to.data)[at] = value;
    } else {
      static_cast<std::uint16_t*>(to.data)[at] =
          to.dtype == DType::bf16 ? narrow_to_bfloat16(value) : narrow_to_float16(value);
    }
  }
};

}  // namespace

void run(const PatchCopy& step) {
  std::int64_t in_matrix = 0;
  for (int row = 0; row < step.count; ++row) {
    for (int column = 0; column < step.patch.depth(); ++column, ++in_matrix) {
      const std::int64_t in_image = step.start_in_image(row) + step.patch.offset(step.image, column);
      if (step.writes_image) {
        Numbers::store(step.image, in_image, Numbers::load(step.matrix, in_matrix));
      } else {
        Numbers::store(step.matrix, in_matrix, Numbers::load(step.image, in_image));
      }
    }
  }
}

void run(const Fold& step) {
  for (int row = 0; row < step.outputs; ++row)
    step.write_bias<Numbers>(row, step.write_row<Numbers>(row, 0, 1));
}

void run(const ColumnParts& step) {
  std::fill_n(step.values, step.count * step.columns, 0.0F);
  for (std::int64_t row = 0; row < step.rows; ++row) {
    float* part = step.values + (row % step.count * step.columns);
    for (int column = 0; column < step.columns; ++column)
      part[column] += Numbers::load(step.matrix, (row * step.columns) + column);
  }
}

void run(const Unfold& step) {
  for (int row = 0; row < step.outputs; ++row) {
    float bias = 0;
    for (int part = 0; part < step.bias_parts.count; ++part)
      bias += step.bias_parts.values[(part * step.outputs) + row];
    if (step.bias_parts.count > 0) step.grad_bias[row] = bias;
    step.write_row<Numbers>(row, 0, 1, bias);
  }
}

void run(const cuda::LibraryProduct& step) {
  const auto left = [&](std::int64_t row, std::int64_t k) {
    return Numbers::load(
        step.left, step.operand_dtype,
        step.order == cuda::Depth::down_columns ? (k * step.rows) + row : (row * step.depth) + k);
  };
  const auto right = [&](std::int64_t column, std::int64_t k) {
    return Numbers::load(
        step.right, step.operand_dtype,
        step.order == cuda::Depth::along_rows ? (column * step.depth) + k : (k * step.columns) + column);
  };
  for (std::int64_t row = 0; row < step.rows; ++row) {
    for (int column = 0; column < step.columns; ++column) {
      double sum = step.bias == nullptr ? 0 : Numbers::load(step.bias, step.result_dtype, column);
      for (int k = 0; k < step.depth; ++k) sum += left(row, k) * right(column, k);
      Numbers::store({step.result, step.result_dtype}, (row * step.columns) + column,
                     static_cast<float>(sum));
    }
  }
}

}  // namespace nearlight::downsampling::cpu
