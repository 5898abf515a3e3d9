// The pieces of the ConvNeXt block that this family's input makers, references and baselines share.
// B samples of T = H·W tokens; activations are matrices with a row for each of the B·T tokens.
#pragma once

#include <cmath>
#include <type_traits>

#include "kit/executor.hpp"
#include "kit/random.hpp"

namespace nearlight::tasks::convnext {

using kit::Executor;
using kit::Index;
using kit::Matrix;
using kit::Transpose;

inline constexpr int kFilter = 7;
inline constexpr int kTaps = kFilter * kFilter;

struct Shape {
  Index batch;
  Index height;
  Index width;
  Index channels;
  Index hidden;

  [[nodiscard]] constexpr Index tokens() const { return height * width; }
  [[nodiscard]] constexpr Index rows() const { return batch * tokens(); }
};

/// An image in either layout, indexed by sample, token and channel.
template <typename T>
struct Image {
  T* data;
  Index sample_stride;
  Index token_stride;
  Index channel_stride;

  NEARLIGHT_HOST_DEVICE T& operator()(Index b, Index t, Index c) const {
    return data[(b * sample_stride) + (t * token_stride) + (c * channel_stride)];
  }
};

/// The elements of a dense tensor, once its dtype and size are known to be what the code will touch.
template <typename T>
T* elements(const TensorView& tensor, Index count) {
  if (tensor.dtype != (std::is_same_v<T, double> ? DType::f64 : DType::f32) || tensor.elements() != count) {
    throw InvalidArgument("a " + std::string(name_of(tensor.dtype)) + " tensor of shape " +
                          to_string(tensor.shape) + " does not fit the block");
  }
  return static_cast<T*>(tensor.data);
}

template <typename T>
Matrix<T> as_matrix(const TensorView& tensor, Index rows, Index columns) {
  if (!tensor.is_row_major())
    throw InvalidArgument("a tensor of shape " + to_string(tensor.shape) + " must be row-major");
  return {elements<T>(tensor, rows * columns), rows, columns};
}

/// A tensor of shape [B, H, W, C], with any order of its axes that keeps H just outside W.
template <typename T>
Image<T> image_of_bhwc(const TensorView& tensor, const Shape& shape) {
  const Dims& strides = tensor.strides;
  if (tensor.shape != Dims{shape.batch, shape.height, shape.width, shape.channels} ||
      (shape.height > 1 && shape.width > 1 && strides[1] != shape.width * strides[2])) {
    throw InvalidArgument("a tensor of shape " + to_string(tensor.shape) +
                          " is not one of the block's images");
  }
  return {elements<T>(tensor, shape.rows() * shape.channels), strides[0], strides[shape.width > 1 ? 2 : 1],
          strides[3]};
}

template <typename T>
Image<T> image_of_bchw(const TensorView& tensor, const Shape& shape) {
  if (tensor.rank() != 4) throw InvalidArgument("an image has four axes, unlike " + to_string(tensor.shape));
  return image_of_bhwc<T>(tensor.permuted({0, 2, 3, 1}), shape);
}

/// A copy of an image with a row for each token.
template <typename Real>
Matrix<Real> token_rows(Executor& run, const Shape& shape, Image<float> image) {
  const Matrix<Real> rows = run.matrix<Real>(shape.rows(), shape.channels);
  run.for_each(
      {shape.batch, shape.tokens(), shape.channels},
      NEARLIGHT_LAMBDA(Index b, Index t, Index c) { rows((b * shape.tokens()) + t, c) = image(b, t, c); });
  return rows;
}

inline Matrix<double> widened(Executor& run, Matrix<float> narrow) {
  const Matrix<double> wide = run.matrix<double>(narrow.rows, narrow.columns);
  run.for_each(
      {1, narrow.rows, narrow.columns},
      NEARLIGHT_LAMBDA(Index, Index i, Index j) { wide(i, j) = narrow(i, j); });
  return wide;
}

/// `matrix` as a factor of a product in `Real`.
template <typename Real>
Matrix<Real> factor(Executor& run, Matrix<float> matrix) {
  if constexpr (std::is_same_v<Real, double>) {
    return widened(run, matrix);
  } else {
    return matrix;
  }
}

template <typename Real>
void sum_columns(Executor& run, Real* sums, Matrix<Real> matrix) {
  run.sum(
      sums, {1, matrix.rows, matrix.columns},
      NEARLIGHT_LAMBDA(Index, Index i, Index j) { return matrix(i, j); });
}

inline void fill_normal(Executor& run, Matrix<float> matrix, kit::Random random, float mean,
                        float deviation) {
  run.for_each(
      {1, matrix.rows, matrix.columns}, NEARLIGHT_LAMBDA(Index, Index i, Index j) {
        matrix(i, j) = mean + (deviation * random.normal((i * matrix.columns) + j));
      });
}

/// visit(tap, token) for each tap of a 7×7 filter centred on token `t` that falls inside the image.
template <typename Visit>
NEARLIGHT_HOST_DEVICE void for_each_tap(const Shape& shape, Index t, Visit visit) {
  const auto height = static_cast<int>(shape.height);
  const auto width = static_cast<int>(shape.width);
  const int top = (static_cast<int>(t) / width) - (kFilter / 2);
  const int left = (static_cast<int>(t) % width) - (kFilter / 2);
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
  for (int tap = 0; tap < kTaps; ++tap) {
    const int h = top + (tap / kFilter);
    const int w = left + (tap % kFilter);
    if (h >= 0 && h < height && w >= 0 && w < width) visit(tap, (h * width) + w);
  }
}

/// GELU in its tanh form.
template <typename Real>
struct Gelu {
  static constexpr Real kSlope = static_cast<Real>(0.7978845608028654);  // √(2/π)
  static constexpr Real kCubic = static_cast<Real>(0.044715);

  NEARLIGHT_HOST_DEVICE static Real value(Real z) {
    return z * (1 + std::tanh(kSlope * (z + (kCubic * z * z * z)))) / 2;
  }

  NEARLIGHT_HOST_DEVICE static Real derivative(Real z) {
    const Real t = std::tanh(kSlope * (z + (kCubic * z * z * z)));
    return ((1 + t) + (z * (1 - (t * t)) * kSlope * (1 + (3 * kCubic * z * z)))) / 2;
  }
};

}  // namespace nearlight::tasks::convnext
