// The executor's primitives as OpenMP loops and BLAS.
#pragma once

#include <algorithm>

#include "kit/primitives.hpp"
#include "support/blas.hpp"

namespace nearlight::kit::backend {

template <typename Body>
void for_each(void* /*stream*/, Extent extent, Body body) {
#pragma omp parallel for collapse(2)
  for (Index i = 0; i < extent.outer; ++i) {
    for (Index j = 0; j < extent.middle; ++j) {
      for (Index k = 0; k < extent.inner; ++k) body(i, j, k);
    }
  }
}

/// Short pieces spread a sum over the threads, and keep its rounding error small.
inline Index pieces_of_sum(Extent extent) { return std::max<Index>(ceil_div(extent.middle, 256), 1); }

template <int Width, typename Real, typename Add>
void sum_pieces(void* /*stream*/, Real* sums, Extent extent, Index pieces, Add add) {
  const Index length = ceil_div(extent.middle, pieces);
#pragma omp parallel for collapse(2)
  for (Index piece = 0; piece < pieces; ++piece) {
    for (Index i = 0; i < extent.outer; ++i) {
      Real* row = sums + (((piece * extent.outer) + i) * extent.inner * Width);
      std::fill_n(row, extent.inner * Width, Real{0});
      for (Index j = piece * length; j < std::min((piece + 1) * length, extent.middle); ++j) {
        for (Index k = 0; k < extent.inner; ++k) add(i, j, k, row + (k * Width));
      }
    }
  }
}

template <typename Real>
void multiply(void* /*stream*/, int rows, int columns, int depth, harness::GemmOperand a,
              harness::GemmOperand b, Real* product) {
  harness::blas_gemm(rows, columns, depth, a, b, product);
}

}  // namespace nearlight::kit::backend
