// The eigenvalues of a real tridiagonal matrix by QR sweeps with Wilkinson's shift, and Q's columns with
// them.
//
// The sweeps follow one another, so their length is eigh's time. One warp works a sweep out. With an explicit
// shift, only the pivots depend on each other, and scaled pivots follow a recurrence without roots. A lane
// for each row then makes the rotations of them. Meanwhile a thread for each of Q's rows applies the sweep
// before.
#pragma once

#include "ops/linalg/small/team.cuh"

namespace nearlight::linalg::small {

/// `magnitude_bits` of a positive number, an instruction sooner.
__device__ inline int leading_bits(float x) { return __float_as_int(x); }
__device__ inline int leading_bits(double x) { return __double2hiint(x); }

/// x · 2^exponent, where both that and x are normal numbers.
template <class R>
__device__ R with_exponent_added(R x, int exponent) {
  const int bits = leading_bits(x) + exponent * (1 << Range<R>::kFractionBits);
  if constexpr (std::is_same_v<R, float>) {
    return __int_as_float(bits);
  } else {
    return __hiloint2double(bits, __double2loint(x));
  }
}

template <class Team>
class Tridiagonal {
  using T = typename Team::T;
  using R = Real<T>;

 public:
  struct alignas(2 * sizeof(R)) Rotation {
    R cosine;
    R sine;
  };

  struct alignas(2 * sizeof(R)) Entries {
    R diagonal;
    R coupling;  ///< to the next row
  };

  struct alignas(kPackBytes) Row : Entries {
    Rotation rotations[2];  ///< of this row and the next, in even and odd sweeps
  };

  /// Rows that no negligible coupling divides.
  struct Span {
    int first;
    int last;
  };

  __device__ Tridiagonal(const Team& team, int size)
      : team_(team),
        size_(size),
        spans_(reinterpret_cast<Span*>(team.shared + team.call.layout.triangle.offset)),
        rows_(reinterpret_cast<Row*>(spans_ + 2)) {}

  [[nodiscard]] __device__ Row& operator[](int row) const { return rows_[row]; }

  /// Room for a column, which nothing here uses.
  [[nodiscard]] __device__ Pack<T>* spare() const {
    static_assert(2 * sizeof(Span) + sizeof(Row) + kPackBytes <= kTridiagonalBytes);
    return reinterpret_cast<Pack<T>*>(rows_ + size_);
  }

  /// The column of Q that belongs to a row.
  [[nodiscard]] __device__ int column_of(int row) const { return (row == 0 ? size_ : row) - 1; }
  [[nodiscard]] __device__ int row_of(int column) const { return column + 1 == size_ ? 0 : column + 1; }

  /// Leaves the eigenvalues on the diagonal, and tells whether it converged. Q may have no rows.
  [[nodiscard]] __device__ bool diagonalize(const Panel<T>& q, int most_sweeps) const {
    const int role = spread_role();
    const int q_row = team_.threads - 1 - role;
    Span left{size_, size_};
    Span due{};
#pragma unroll 1
    for (int sweep = 0;; ++sweep) {
      bool sweeps = false;
      if (role < cuda::kWarpSize) {
        narrow(left);
        sweeps = left.last > 0 && sweep < most_sweeps * size_;
        if (role == 0 && size_ > 0) spans_[sweep % 2] = sweeps ? left : Span{};
        const R shift = sweeps ? shift_of(left.last) : 0;
        if (sweeps) find_pivots(left, shift, sweep % 2, role == 0);
        left.first = rotate(left, shift, sweep % 2, role, sweeps);
      }
      if (q_row < q.rows && due.first < due.last) apply(q, q_row, due, 1 - sweep % 2);
      if (__syncthreads_or(sweeps ? 1 : 0) == 0) break;
      if (size_ > 0) due = spans_[sweep % 2];
    }
    if (role == 0 && left.last > 0) team_.header->unsettled_sweeps = 1;
    __syncthreads();
    return team_.header->unsettled_sweeps == 0;
  }

 private:
  /// The chains of a multiprocessor's blocks should not all fall to one warp scheduler.
  [[nodiscard]] __device__ int spread_role() const {
    constexpr unsigned kGoldenRatio = 0x9e3779b9U;
    const auto warp = static_cast<int>(__umulhi(blockIdx.x * kGoldenRatio, team_.threads / cuda::kWarpSize));
    return (team_.thread + warp * cuda::kWarpSize) % team_.threads;
  }

  /// `find_pivots` multiplies so many rows' entries, in units of kUnit, before it scales. None may be under
  /// kLeastCoupling.
  static constexpr bool kHasRange = std::is_same_v<R, double>;
  static constexpr int kRowsAtOnce = kHasRange ? 4 : 1;
  static constexpr R kUnit = kHasRange ? 0x1p230 : 1;
  static constexpr R kLeastCoupling = kHasRange ? 0x1p130 : Range<R>::kLeastRotated;
  static_assert(Range<double>::kExponent == 230);

  /// Under the rounding of its neighbour on the diagonal, or far under that of the largest entry.
  static __device__ bool is_negligible(R coupling, R diagonal) {
    constexpr int kDigits = std::numeric_limits<R>::digits << Range<R>::kFractionBits;
    return magnitude_bits(coupling) <=
           max(magnitude_bits(diagonal) - kDigits, magnitude_bits(kLeastCoupling));
  }

  [[nodiscard]] __device__ bool splits_before(int row) const {
    return is_negligible(rows_[row - 1].coupling, fabs(rows_[row - 1].diagonal) + fabs(rows_[row].diagonal));
  }

  /// Drops the rows that have converged from the end, and goes on to the span before if none is left.
  __device__ void narrow(Span& span) const {
    while (span.last > 0 && (span.first == span.last || splits_before(span.last))) {
      if (--span.last >= span.first) continue;
      span.first = span.last;
      while (span.first > 0 && !splits_before(span.first)) --span.first;
    }
  }

  /// The eigenvalue of the last two rows that is nearer to the last entry.
  [[nodiscard]] __device__ R shift_of(int last) const {
    const R half_gap = (rows_[last - 1].diagonal - rows_[last].diagonal) / 2;
    const R coupling_square = square(rows_[last - 1].coupling);
    const R radius_square = add_square(coupling_square, half_gap);
    const R radius = copysign(radius_square * inverse_root(radius_square), half_gap);
    return rows_[last].diagonal - coupling_square * reciprocal(half_gap + radius);
  }

  /// Leaves each row's pivot where its rotation will go, as a multiple and that factor's square.
  ///
  /// With the coupling e, the pivot p has the length r = √(p² + e²) and the cosine p / r. The next pivot is
  /// (p d − c e²) / r, for the next shifted diagonal entry d and the cosine c before. Here the factor grows
  /// by r in place of the division, and every few rows a power of two brings it near 1.
  __device__ void find_pivots(Span span, R shift, int parity, bool stores) const {
    constexpr R kInUnits = 1 / kUnit;
    R pivot = (rows_[span.first].diagonal - shift) * kInUnits;
    R cosine = 1;
    R factor_square = 1;
    R coupling = rows_[span.first].coupling;
    if (stores) rows_[span.first].rotations[parity] = {pivot, factor_square};
    Entries next[kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) next[i] = rows_[min(span.first + 1 + i, span.last)];
#pragma unroll 4 / kRowsAtOnce
    for (int first = span.first + 1; first <= span.last; first += kRowsAtOnce) {
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) {
        const R coupling_square = square(coupling * kInUnits);
        const R shifted = next[i].diagonal * kInUnits - shift * kInUnits;
        coupling = next[i].coupling;
        next[i] = rows_[min(first + i + kRowsAtOnce, span.last)];  // ahead of the chain
        factor_square = add_square(coupling_square * factor_square, pivot);
        const R coupled = cosine * coupling_square;
        cosine = pivot;
        pivot = fma(pivot, shifted, -coupled);
        if (i == kRowsAtOnce - 1) {
          const int half = exponent_of_bits<R>(leading_bits(factor_square)) >> 1;
          const R scale = with_exponent_added(R{1}, -half);
          cosine *= scale;
          pivot *= scale;
          factor_square = with_exponent_added(factor_square, -2 * half);
        }
        if (stores && first + i <= span.last) rows_[first + i].rotations[parity] = {pivot, factor_square};
      }
    }
  }

  /// Ends the sweep, and gives the first row of the span's last part that is still undivided. Every lane of
  /// the warp calls it. A team that shares its warp has a lane for each row.
  [[nodiscard]] __device__ int rotate(Span span, R shift, int parity, int lane, bool wanted) const {
    const int lanes = min(team_.threads, cuda::kWarpSize);
    int first = span.first;
    int start = span.first;
#pragma unroll 1
    do {
      __syncwarp();
      const int row = start + lane;
      const bool exists = wanted && row <= span.last;
      const bool is_inner = wanted && row < span.last;
      const Rotation scaled = exists ? rows_[row].rotations[parity] : Rotation{1, 1};
      const R coupling = is_inner ? rows_[row].coupling : 1;
      const R shifted = is_inner ? rows_[row + 1].diagonal - shift : 0;
      const R pivot = scaled.cosine * kUnit * inverse_root(scaled.sine);
      const R length_square = add_square(coupling * coupling, pivot);
      const R inverse = inverse_root(length_square);
      const Rotation own{pivot * inverse, coupling * inverse};
      if (is_inner) rows_[row].rotations[parity] = own;
      __syncwarp();

      const bool follows = exists && row > span.first;
      const Rotation before = follows ? rows_[row - 1].rotations[parity] : Rotation{1, 0};
      const R from_next = own.sine * (own.cosine * before.cosine * coupling + own.sine * shifted);
      const R diagonal = before.cosine * pivot + (is_inner ? from_next : 0) + shift;
      const R new_coupling = before.sine * (is_inner ? length_square * inverse : pivot);
      if (exists) rows_[row].diagonal = diagonal;
      if (follows) rows_[row - 1].coupling = new_coupling;
      const unsigned votes = __ballot_sync(0xffffffffU, is_inner && is_negligible(new_coupling, diagonal));
      const unsigned splits = votes >> (cuda::lane_index() - lane) << (cuda::kWarpSize - lanes);
      if (splits != 0) first = start + lanes - 1 - __clz(static_cast<int>(splits));
      start += cuda::kWarpSize;
    } while (wanted && start <= span.last);
    return first;
  }

  __device__ void apply(const Panel<T>& q, int q_row, Span span, int parity) const {
    constexpr int kInFlight = 4;
    T* place = &q.at(q_row, column_of(span.first));
    T carried = *place;
    const auto turn = [&](int row, T next, Rotation rotation) {
      *place = carried * rotation.cosine + next * rotation.sine;
      carried = next * rotation.cosine + carried * -rotation.sine;
      place = &q.at(q_row, row);  // the next row's column
    };
    int row = span.first;
#pragma unroll 1
    for (; row + kInFlight <= span.last; row += kInFlight) {
      T entries[kInFlight];
      Rotation rotations[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        entries[i] = q.at(q_row, row + i);
        rotations[i] = rows_[row + i].rotations[parity];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) turn(row + i, entries[i], rotations[i]);
    }
#pragma unroll 1
    for (; row < span.last; ++row) turn(row, q.at(q_row, row), rows_[row].rotations[parity]);
    *place = carried;
  }

  const Team& team_;
  int size_;
  Span* spans_;  // of even and odd sweeps
  Row* rows_;
};

}  // namespace nearlight::linalg::small
