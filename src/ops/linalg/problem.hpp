// What every back end of the batched algebra takes, once the arguments are checked.
#pragma once

#include <complex>
#include <cstdint>

#include "core/host_device.hpp"
#include "nearlight/linalg.hpp"

namespace nearlight::linalg {

NEARLIGHT_HOST_DEVICE constexpr bool is_qr(Method method) {
  return method == Method::qr || method == Method::qr_complete;
}
NEARLIGHT_HOST_DEVICE constexpr bool is_hermitian(Method method) {
  return method == Method::eigh || method == Method::eigvalsh;
}
NEARLIGHT_HOST_DEVICE constexpr bool is_full(Method method) {
  return method == Method::qr_complete || method == Method::svd_full;
}
NEARLIGHT_HOST_DEVICE constexpr bool has_vectors(Method method) {
  return method != Method::svdvals && method != Method::eigvalsh;
}

/// Where a matrix lies in its operand's memory. Everything counts elements, and may be negative.
struct Placement {
  std::int64_t offset = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
};

/// C (rows × columns) = alpha · A (rows × depth) · B (depth × columns) + beta · C.
struct Product {
  std::int32_t rows = 0;
  std::int32_t columns = 0;
  std::int32_t depth = 0;
  Placement a{};
  Placement b{};
  Placement c{};
};

/// A (rows × columns) = left · right for QR, and left · diag(values) · right for the SVD. Both are thin.
struct Factorization {
  std::int32_t rows = 0;
  std::int32_t columns = 0;
  std::int64_t index = 0;  ///< of its status
  Placement a{};
  Placement left{};
  Placement right{};
  std::int64_t values = 0;  ///< the offset of its singular values, which are contiguous
};

/// Equal matrices: the i-th is `first`, with i steps added to its offsets.
struct EqualProducts {
  std::int64_t count = 0;
  Product first{};
  std::int64_t a_step = 0;
  std::int64_t b_step = 0;
  std::int64_t c_step = 0;
};

struct EqualFactorizations {
  std::int64_t count = 0;
  Factorization first{};  ///< the i-th has the index `first.index + i`
  std::int64_t a_step = 0;
  std::int64_t left_step = 0;
  std::int64_t right_step = 0;
  std::int64_t values_step = 0;
};

NEARLIGHT_HOST_DEVICE inline Product nth(const EqualProducts& batch, std::int64_t index) {
  Product product = batch.first;
  product.a.offset += index * batch.a_step;
  product.b.offset += index * batch.b_step;
  product.c.offset += index * batch.c_step;
  return product;
}

NEARLIGHT_HOST_DEVICE inline Factorization nth(const EqualFactorizations& batch, std::int64_t index) {
  Factorization matrix = batch.first;
  matrix.index += index;
  matrix.a.offset += index * batch.a_step;
  matrix.left.offset += index * batch.left_step;
  matrix.right.offset += index * batch.right_step;
  matrix.values += index * batch.values_step;
  return matrix;
}

/// The memory that a batch's offsets count from.
struct ProductOperands {
  DType dtype = DType::f64;
  const void* a = nullptr;
  const void* b = nullptr;
  void* c = nullptr;
  bool conjugate_a = false;
  bool conjugate_b = false;
  std::complex<double> alpha = 1;
  std::complex<double> beta = 0;  ///< at 0, C is not read
};

struct FactorizationOperands {
  const void* a = nullptr;
  void* left = nullptr;
  void* right = nullptr;
  void* values = nullptr;
  std::int32_t* status = nullptr;  ///< may be null
  bool conjugate_a = false;
};

/// What a matrix's status holds. Unless it is OK, all of that matrix's results are NaN.
inline constexpr std::int32_t kStatusOk = 0;
inline constexpr std::int32_t kStatusNotFinite = 1;
inline constexpr std::int32_t kStatusNotConverged = 2;
inline constexpr std::int32_t kStatusNotPositiveDefinite = 3;
inline constexpr std::int32_t kStatusSingular = 4;

}  // namespace nearlight::linalg
