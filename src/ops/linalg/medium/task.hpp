// One matrix's way through the kernels, and its part of the workspace.
//
// B is the tall matrix of `height` × `rank` that they work on: A, or a wide A's adjoint, or for QR its first
// columns. Householder's reflectors give B = Q R, and R is the core. Its SVD is R = L Σ Vᴴ, and the basis is
// Q L, or for QR just Q. A Hermitian matrix is Q T Qᴴ instead, and L has the eigenvectors of that tridiagonal
// T.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/host_device.hpp"
#include "ops/linalg/problem.hpp"

namespace nearlight::linalg::medium {

inline constexpr int kLargestRank = 512;
/// Up to this rank, a core goes to the kernel for small matrices.
inline constexpr int kLargestSmallCore = 64;
/// A taller matrix with more columns than that is reflected in windows of so many columns.
inline constexpr int kTallestInOneWindow = 8192;
inline constexpr int kWindowColumns = 16;
/// Jacobi's method moves columns between blocks in groups of this many.
inline constexpr int kGroupColumns = 8;

/// On a multiprocessor, whose registers hold two columns for each of their warps.
NEARLIGHT_HOST_DEVICE constexpr int rotating_blocks_that_fit(std::size_t element_bytes, int rank) {
  return element_bytes * static_cast<std::size_t>(rank) <= 2048 ? 2 : 1;
}

inline constexpr int kHoldingWarps = 16;

/// Of a column, in a thread's registers.
NEARLIGHT_HOST_DEVICE constexpr int held_entries(std::size_t element_bytes) {
  return element_bytes == 16 ? 8 : 16;
}

/// How many columns the registers of a block hold. It is a power of two, or zero.
NEARLIGHT_HOST_DEVICE constexpr int held_columns(std::size_t element_bytes, int height) {
  int columns = kHoldingWarps;
  for (int rows = 32 * held_entries(element_bytes); rows < height && columns > 0; rows *= 2) columns /= 2;
  return columns;
}

/// A Hermitian matrix's triangle is reduced in strips of this many columns.
inline constexpr int kStripColumns = 4;

/// Of the strips up to this height.
NEARLIGHT_HOST_DEVICE constexpr int strip_entries(int height) {
  return height * (height + kStripColumns) / 2;
}

struct Extents {
  bool is_turned = false;  ///< V, and not the basis, is A's left factor
  int height = 0;
  int rank = 0;
  int vectors = 0;  ///< columns of the basis

  NEARLIGHT_HOST_DEVICE Extents(Method method, const Factorization& matrix)
      : is_turned(!is_qr(method) && matrix.rows < matrix.columns),
        height(is_turned ? matrix.columns : matrix.rows),
        rank(matrix.rows < matrix.columns ? matrix.rows : matrix.columns),
        vectors(is_full(method)       ? height
                : has_vectors(method) ? rank
                                      : 0) {}

  /// Windows allow no pivots, so such a matrix's core goes through all stages as a matrix of its own.
  [[nodiscard]] NEARLIGHT_HOST_DEVICE bool has_windows() const {
    return height > kTallestInOneWindow && rank > kLargestSmallCore;
  }

  /// Whether `rotate_columns` takes the core.
  [[nodiscard]] NEARLIGHT_HOST_DEVICE bool is_rotated(Method method) const {
    return !is_qr(method) && !is_hermitian(method) && rank > kLargestSmallCore && !has_windows();
  }

  /// Of B's rows while they are reflected. An odd one spreads a column over the banks.
  [[nodiscard]] NEARLIGHT_HOST_DEVICE int stride() const { return rank | 1; }
};

/// It is zero at the start of a call.
struct Progress {
  unsigned reflecting_arrivals;
  unsigned rotating_arrivals;
  int largest_bits;
  int unsettled_sweeps;
  int overflows;
};

/// Where the parts of a matrix's memory start, in elements. Matrices are column-major, unless they say
/// otherwise.
struct Area {
  std::int64_t basis = 0;       ///< and before it B, row-major, where shared memory cannot hold that
  std::int64_t reflectors = 0;  ///< Y
  std::int64_t couplings = 0;   ///< the upper triangle T⁻¹ of Q = (I − Y T Yᴴ) D, with its diagonal inverted
  std::int64_t tops = 0;        ///< Yᴴ D, for the first `rank` rows of Y
  std::int64_t phases = 0;      ///< D's diagonal
  std::int64_t weights = 0;     ///< T Yᴴ D L
  std::int64_t core = 0;        ///< row-major
  std::int64_t left = 0;        ///< L
  std::int64_t right = 0;       ///< Vᴴ, row-major
  std::int64_t values = 0;
  std::int64_t tridiagonal = 0;  ///< T's diagonal, then its couplings
  std::int64_t rotations = 0;    ///< their product
  std::int64_t unsorted = 0;     ///< values
  std::int64_t peaks = 0;        ///< two elements for each vector
  std::int64_t product = 0;      ///< the polar factor of B; or the transpose of a wide R's last columns
  std::int64_t square = 0;       ///< the polar decomposition's H
  std::int64_t exchange = 0;     ///< the rest is for the blocks that reflect it

  NEARLIGHT_HOST_DEVICE Area(Method method, std::size_t element_bytes, const Factorization& matrix,
                             std::int64_t start) {
    const Extents extents(method, matrix);
    const std::int64_t height = extents.height;
    const std::int64_t rank = extents.rank;
    const std::int64_t columns = matrix.columns;
    const bool iterates = !is_qr(method);
    const bool is_polar = method == Method::polar;
    const auto take = [&start](bool is_needed, std::int64_t elements) {
      const std::int64_t part = start;
      start += is_needed ? round_up(elements, kAlignment) : 0;
      return part;
    };
    const bool keeps_reflectors = has_vectors(method) || !is_hermitian(method);
    reflectors = take(keeps_reflectors, height * rank);
    couplings = take(keeps_reflectors, rank * rank);
    phases = take(true, rank);
    left = take(iterates && has_vectors(method), rank * rank);
    values = take(iterates, rank);
    peaks = take(true, std::int64_t{2} * extents.vectors);
    if (is_hermitian(method)) {
      tridiagonal = take(true, 2 * rank);
      // The strips, then three squares of float64, then the basis.
      core = basis = take(true, ceil_div(3 * rank * rank * 8, static_cast<std::int64_t>(element_bytes)));
      exchange = start;
      return;
    }
    basis = take(true, height * (extents.vectors > extents.stride() ? extents.vectors : extents.stride()));
    tops = take(has_vectors(method), rank * rank);
    weights = take(has_vectors(method), rank * extents.vectors);
    core = take(true, rank * rank);
    right = take(iterates && has_vectors(method), rank * rank);
    rotations = take(has_vectors(method) && extents.is_rotated(method), rank * rank);
    unsorted = take(iterates, rank);
    product = take(is_polar || !iterates, rank * (is_polar ? height : columns - rank));
    square = take(is_polar, columns * columns);
    exchange = start;
  }

  /// After two steps' worth of a row of B and of two sums for each column and block.
  [[nodiscard]] NEARLIGHT_HOST_DEVICE std::int64_t window_sums(std::int64_t rank, std::int64_t blocks) const {
    return exchange + round_up(2 * rank * (1 + 2 * blocks), kAlignment);
  }

  /// A window has a sum for each of its columns and B's, and a part of one from each of the blocks' threads.
  [[nodiscard]] std::int64_t end(const Extents& extents, std::int64_t blocks) const {
    return window_sums(extents.rank, blocks) +
           (extents.has_windows() ? (1 + blocks) * kWindowColumns * kLargestRank : 0);
  }

 private:
  static constexpr int kAlignment = 16;
};

struct Task {
  Factorization matrix{};
  std::int64_t start = 0;  ///< of its Area
};

/// How a launch's blocks are shared among the tasks: `each` apiece, or from firsts[i] up to firsts[i + 1].
struct Shares {
  std::int64_t blocks = 0;
  std::int64_t each = 0;
  const std::int64_t* firsts = nullptr;
  int most = 0;  ///< that work on one task; any others idle
};

}  // namespace nearlight::linalg::medium
