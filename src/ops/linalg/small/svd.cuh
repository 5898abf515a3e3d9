// The SVD of a tall B, which is A or its adjoint.
//
// Pivoted QR gives B = Q R. Jacobi rotations J make the columns of X = Rᴴ orthogonal, X J = W Σ, and so
// B = (Q J) Σ Wᴴ. After the QR about seven sweeps suffice, whatever the spectrum. Where Σ has zeros, another
// QR fills W up. For full factors, columns of zeros make B square; pivoting takes them last, and only Q has
// them.
//
// A short Q is rotated along with X. For a longer one that would double the time, so Q J is found afterwards,
// by a QR of B W whose R is Σ, to within the rounding of B. Unless B is nearly singular, Gram–Schmidt serves
// for that.
#pragma once

#include "ops/linalg/small/gram_schmidt.cuh"
#include "ops/linalg/small/householder.cuh"
#include "ops/linalg/small/jacobi.cuh"

namespace nearlight::linalg::small {

/// `derived` is for the full factors and the polar ones, so that the thin SVD's kernel has none of their
/// code.
enum class SvdUse : std::uint8_t { thin, derived };

template <class Team, SvdUse kUse>
class Svd {
  using T = typename Team::T;
  using R = Real<T>;

 public:
  __device__ Svd(const Team& team, const Factorization& matrix, bool with_vectors, bool is_polar = false)
      : team_(team),
        matrix_(matrix),
        with_vectors_(with_vectors),
        is_polar_(kUse == SvdUse::derived && is_polar),
        is_full_(kUse == SvdUse::derived && !is_polar),
        is_wide_(matrix.rows < matrix.columns),
        count_(min(matrix.rows, matrix.columns)),
        q_(team.panel(team.call.layout.matrix, max(matrix.rows, matrix.columns),
                      is_full_ ? max(matrix.rows, matrix.columns) : count_)),
        x_(team.panel(team.call.layout.triangle, count_, count_)) {}

  __device__ std::int32_t run(int most_sweeps) {
    load();
    if (!team_.scale(q_, /*by_column=*/false)) {
      status_ = kStatusNotFinite;
      q_.columns = x_.columns = 0;
    }
    if (!rotate(most_sweeps)) status_ = kStatusNotConverged;
    const bool has_zeros = take_values();
    if (with_vectors_) {
      complete_vectors(has_zeros);
      if (is_polar_) return store_polar();
      fix_gauge();
      store_vectors();
    }
    return status_;
  }

 private:
  __device__ void load() const {
    team_.load(q_, transposed(matrix_.a, is_wide_), team_.call.operands.conjugate_a != is_wide_,
               [&](int, int column) { return !is_full_ || column < count_; });
  }

  /// The same for all of a block's teams.
  [[nodiscard]] __device__ bool is_short() const {
    const Layout& layout = team_.call.layout;
    return Team::kLanes == kFewLanes ||
           (with_vectors_ ? layout.most_rows : layout.most_steps) <= kShortEntries * Team::kLanes;
  }

  // X's column for a row of R goes where Q's column for that step lies. X's rows are B's columns as they
  // came.
  [[nodiscard]] __device__ bool rotate(int most_sweeps) {
    Householder<Team, Pivots::yes> householder(team_, q_);
    householder.triangularize();
    for (EntryWalk walk(team_.thread, team_.threads, x_.padded_rows(), x_.columns, true); walk.inside();
         walk.advance()) {
      const int step = walk.column();
      x_.at(walk.row(), householder.pivot(step)) =
          walk.row() < count_ ? conjugate(householder.upper(step, walk.row())) : T{};
    }
    if (with_vectors_ && is_short()) householder.form_q();
    __syncthreads();
    if (!with_vectors_) q_.rows = 0;
    const auto by_norm = [&](int place) { return householder.pivot(place); };
    return is_short() ? Jacobi<Team, true>(team_, x_, q_, by_norm).run(most_sweeps)
                      : Jacobi<Team, false>(team_, x_, q_, by_norm).run(most_sweeps);
  }

  [[nodiscard]] __device__ R unscaled(R norm, int column) const {
    return PowerOfTwo<R>(team_.notes[column].exponent).times(norm);
  }

  /// Ranks and stores the columns' norms, and divides X by them. Tells whether that made a column zero.
  [[nodiscard]] __device__ bool take_values() {
    bool has_zeros = false;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const R squared = team_.squared_norm(x_, team_.own(i));
      const R inverse = squared >= Range<R>::kLeastSquare ? inverse_root(squared) : 0;
      const R factor = squared >= Range<R>::kLeastRotated ? inverse : 0;
      norms_[i] = root_from_inverse(squared, inverse);
      team_.update_column(x_, team_.own(i), [&](int, T entry) { return entry * factor; });
      if (team_.own(i) >= x_.columns) continue;
      has_zeros |= factor == 0;
      if (team_.lane == 0) team_.notes[team_.own(i)].norm = norms_[i];
      if (!is_polar_ && !is_finite(unscaled(norms_[i], team_.own(i)))) atomicOr(&team_.header->overflows, 1);
    }
    __syncthreads();
    if (is_polar_) return has_zeros;
    if (team_.header->overflows != 0) status_ = kStatusNotFinite;
    R* values = static_cast<R*>(team_.call.operands.values) + matrix_.values;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int column = team_.own(i);
      const int rank = team_.rank_of(column, norms_[i], x_.columns);
      if (team_.lane != 0 || column >= count_) continue;
      if (status_ == kStatusOk) {
        team_.notes[rank].ranked = column;
        values[rank] = unscaled(norms_[i], column);
      } else {
        values[column] = not_a_number<R>();
      }
    }
    return has_zeros;
  }

  // Pivoting takes W's unit columns first, and gives them back as they were. The loop saves a copy of the QR.
  __device__ void complete_vectors(bool has_zeros) const {
    if (has_zeros) atomicOr(&team_.header->has_zeros, 1);
    const bool completes_w = __syncthreads_or(has_zeros ? 1 : 0) != 0;
#pragma unroll 1
    for (int turn = completes_w ? 0 : 1; turn < (is_short() ? 1 : 2); ++turn) {
      Panel<T> panel = either(turn == 0);
      if (turn == 0 && team_.header->has_zeros == 0) panel.columns = 0;
      if (turn == 1) form_b_times_w();
      if (turn == 1 && !completes_w && try_gram_schmidt()) return;
      Householder<Team, Pivots::yes> householder(team_, panel);
      householder.triangularize();
      householder.form_q();
    }
  }

  /// The columns of B W are orthogonal but for the rounding of the longest one.
  [[nodiscard]] __device__ bool try_gram_schmidt() const {
    if constexpr (kUse == SvdUse::thin && Team::kLanes == kFullLanes) {
      if (team_.call.layout.teams > 1 || status_ != kStatusOk || count_ == 0) return false;
      const auto exponent = [&](int rank) {
        return exponent_of_bits<R>(magnitude_bits(team_.notes[team_.notes[rank].ranked].norm));
      };
      constexpr int kBitsOfW = std::numeric_limits<R>::digits - 5;
      const int bits = kBitsOfW - (exponent(0) - exponent(count_ - 1));
      if (bits >= GramSchmidt<Team>::kLeastBits) {
        GramSchmidt<Team>(team_, q_).run(bits);
        return true;
      }
    }
    return false;
  }

  /// In Q's place, a short column's worth of rows at a time.
  __device__ void form_b_times_w() const {
    constexpr int kPacks = kShortEntries / Pack<T>::kSize;
    load();
    const PowerOfTwo<R> scale(q_.columns > 0 ? -team_.notes[0].exponent : 0);
#pragma unroll 1
    for (int i = 0; i < 2; ++i)
      team_.update_column(q_, team_.own(i), [&](int, T entry) { return scale.times(entry); });
    __syncthreads();
    const int depth = team_.own(0) < x_.columns ? x_.columns : 0;
    const int columns[2] = {team_.own(0), min(team_.own(1), x_.columns - 1)};
#pragma unroll 1
    for (int row = 0; row < team_.call.layout.most_rows; row += kShortEntries * Team::kLanes) {
      const auto pack = [&](int p) { return row / Pack<T>::kSize + p * Team::kLanes + team_.lane; };
      Pack<T> sums[2][kPacks]{};
#pragma unroll 2
      for (int k = 0; k < depth; ++k) {
        const T factors[2] = {x_.at(k, columns[0]), x_.at(k, columns[1])};
#pragma unroll
        for (int p = 0; p < kPacks; ++p) {
          const Pack<T> b = q_.column(k)[min(pack(p), q_.packs() - 1)];
#pragma unroll
          for (int e = 0; e < Pack<T>::kSize; ++e) {
#pragma unroll
            for (int i = 0; i < 2; ++i) sums[i][p].at[e] = add_product(sums[i][p].at[e], b.at[e], factors[i]);
          }
        }
      }
      __syncthreads();
#pragma unroll
      for (int p = 0; p < kPacks; ++p) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          if (team_.own(i) < x_.columns && pack(p) < q_.packs())
            q_.column(team_.own(i))[pack(p)] = sums[i][p];
        }
      }
      __syncthreads();
    }
  }

  [[nodiscard]] __device__ Panel<T> either(bool is_x) const {
    return {is_x ? x_.data : q_.data, is_x ? x_.stride : q_.stride, is_x ? x_.rows : q_.rows,
            is_x ? x_.columns : q_.columns};
  }
  [[nodiscard]] __device__ Panel<T> u() const { return either(is_wide_); }
  [[nodiscard]] __device__ Panel<T> v() const { return either(!is_wide_); }

  /// Turns each pair of columns so that the first largest entry of U's is real and positive.
  __device__ void fix_gauge() const {
#pragma unroll 1
    for (int i = 0; i < 2; ++i) {
      const int column = team_.own(i);
      // Only Q has columns after the count, and they are in gauge on their own.
      const bool gauges_x = is_wide_ && !(is_full_ && column >= count_);
      const T turn = team_.put_in_gauge(either(gauges_x), column);
      team_.update_column(either(!gauges_x), column, [&](int, T entry) { return entry * turn; });
    }
    __syncthreads();
  }

  __device__ void store_vectors() const {
    const FactorizationOperands& operands = team_.call.operands;
    const auto store = [&](void* to, const Placement& placement, const Panel<T>& from, bool conjugates) {
      team_.store(to, placement, from.rows, is_full_ ? from.rows : count_, [&](int row, int rank) {
        if (status_ != kStatusOk) return not_a_number<T>();
        return conjugate(from.at(row, is_full_ && rank >= count_ ? rank : team_.notes[rank].ranked),
                         conjugates);
      });
    };
    store(operands.left, matrix_.left, u(), false);
    store(operands.right, transposed(matrix_.right, true), v(), true);
  }

  /// V Σ Vᴴ and U Vᴴ. Each entry of the first is computed as in its lower triangle, to be exactly Hermitian.
  [[nodiscard]] __device__ std::int32_t store_polar() const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (team_.lane == 0 && team_.own(i) < count_) team_.notes[team_.own(i)].norm = norms_[i];
    }
    __syncthreads();
    const FactorizationOperands& operands = team_.call.operands;
    const int size = matrix_.columns;
    const auto times_vh = [&](int column, const auto& left) {
      T sum{};
#pragma unroll 4
      for (int k = 0; k < count_; ++k) sum = add_product(sum, left(k), conjugate(v().at(column, k)));
      return sum;
    };
    const PowerOfTwo<R> unscale(count_ > 0 ? team_.notes[0].exponent : 0);
    team_.store(
        operands.right, matrix_.right, status_ == kStatusOk ? size : 0, size, [&](int row, int column) {
          const T lower = unscale.times(times_vh(
              min(row, column), [&](int k) { return v().at(max(row, column), k) * team_.notes[k].norm; }));
          if (!is_finite(lower)) atomicOr(&team_.header->overflows, 1);
          return row == column ? number<T>(real_part(lower)) : conjugate(lower, row < column);
        });
    __syncthreads();
    const std::int32_t status = team_.header->overflows != 0 ? kStatusNotFinite : status_;
    if (status != kStatusOk)
      team_.store(operands.right, matrix_.right, size, size, [](int, int) { return not_a_number<T>(); });
    team_.store(operands.left, matrix_.left, matrix_.rows, size, [&](int row, int column) {
      return status == kStatusOk ? times_vh(column, [&](int k) { return u().at(row, k); })
                                 : not_a_number<T>();
    });
    return status;
  }

  const Team& team_;
  const Factorization& matrix_;
  bool with_vectors_;
  bool is_polar_;
  bool is_full_;
  bool is_wide_;
  std::int32_t status_ = kStatusOk;
  int count_;
  Panel<T> q_;
  Panel<T> x_;
  R norms_[2]{};  // of the slot's columns of X J
};

}  // namespace nearlight::linalg::small
