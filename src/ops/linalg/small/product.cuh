// What the kernels for C = alpha · A B + beta · C have in common.
#pragma once

#include <bit>

#include "core/host_device.hpp"
#include "ops/linalg/small/batch.cuh"
#include "ops/linalg/small/scalar.cuh"

namespace nearlight::linalg::small {

/// The depth of one product on the tensor cores.
inline constexpr int kStepDepth = 4;

// g and q of double_matrix.cuh.
__device__ inline int quad() { return cuda::lane_index() / 4; }
__device__ inline int quad_lane() { return cuda::thread_index() % 4; }

/// The column of B that a lane loads so as to end up with columns q and q + 4. Stores to a row-major C then
/// cover whole sectors too.
__device__ inline int interleaved_quad() { return quad() / 2 + quad() % 2 * 4; }

/// A launch's products, and extents that none of them exceeds.
struct Products {
  Batch<EqualProducts> batch;
  int rows;
  int columns;
};

/// Which part of which C.
struct TilePlace {
  std::int64_t index;
  int row;
  int column;
};

template <class T>
struct ProductCall {
  Batch<EqualProducts> batch;
  const T* a;
  const T* b;
  T* c;
  T alpha;
  T beta;
  bool conjugate_a;
  bool conjugate_b;
  bool reads_a_and_b;
  bool reads_c;
  int row_bits;  // a matrix has 2^row_bits × 2^column_bits tiles, of which some may lie outside it
  int column_bits;

  static ProductCall of(const Products& products, const ProductOperands& operands, int tile_extent) {
    const auto scalar = [](std::complex<double> z) {
      return number<T>(static_cast<Real<T>>(z.real()), static_cast<Real<T>>(z.imag()));
    };
    const auto bits_for = [&](int extent) {
      return std::countr_zero(std::bit_ceil(static_cast<unsigned>(ceil_div(extent, tile_extent))));
    };
    return {.batch = products.batch,
            .a = static_cast<const T*>(operands.a),
            .b = static_cast<const T*>(operands.b),
            .c = static_cast<T*>(operands.c),
            .alpha = scalar(operands.alpha),
            .beta = scalar(operands.beta),
            .conjugate_a = operands.conjugate_a,
            .conjugate_b = operands.conjugate_b,
            .reads_a_and_b = operands.alpha != 0.0,
            .reads_c = operands.beta != 0.0,
            .row_bits = bits_for(products.rows),
            .column_bits = bits_for(products.columns)};
  }

  [[nodiscard]] std::int64_t tiles() const { return batch.equal.count << (row_bits + column_bits); }

  [[nodiscard]] __device__ TilePlace place_of(std::int64_t tile, int tile_extent) const {
    const int within = static_cast<int>(tile) & ((1 << (row_bits + column_bits)) - 1);
    return {tile >> (row_bits + column_bits), (within >> column_bits) * tile_extent,
            (within & ((1 << column_bits) - 1)) * tile_extent};
  }

  template <bool ReadsC>
  __device__ void store(T* to, T sum) const {
    *to = ReadsC ? add_product(alpha * sum, beta, *to) : alpha * sum;
  }
};

/// Launches a kernel that is for float64 alone, if one suits these extents, and tells whether it did.
bool try_multiply_f64(const Products& products, const ProductOperands& operands, StreamView stream);

}  // namespace nearlight::linalg::small
