// One-sided Jacobi: rotates pairs of X's columns until all are orthogonal.
//
// The columns stand in a line. Neighbours rotate and change places, in even and odd pairs by turns, so that
// all have met once the line is reversed. A slot keeps the column at its odd place in registers, and only the
// guest from its left or right passes through shared memory.
//
// A round is one chain of loads, three sums, two inverse roots and stores. A short Q is no part of that
// chain: it gets the same rotations a round late.
#pragma once

#include "ops/linalg/small/team.cuh"

namespace nearlight::linalg::small {

// The branches of && would cut a round into pieces that cannot overlap.
template <class... Conditions>
__device__ bool all_of(Conditions... conditions) {
  return (static_cast<int>(conditions) & ...) != 0;
}

/// The rotation that makes two columns orthogonal, from their squared norms and their product.
template <class T>
struct PairAngle {
  using R = Real<T>;
  static constexpr R kUlp = std::numeric_limits<R>::epsilon();
  static constexpr R kOrthogonalCosine = 4 * kUlp;

  R cosine;
  T sine;
  bool is_due;    ///< not if they are orthogonal, or a squared norm is under `least`
  bool is_small;  ///< too small to disturb other pairs

  __device__ PairAngle(R first, R second, T cross, R least) {
    // tan 2θ = cross / half the difference.
    const R cross_square = square(cross);
    const R half_difference = (second - first) / 2;
    const R inverse_length = inverse_root(add_square(half_difference * half_difference, cross));
    const R cosine_square = R{0.5} + fabs(half_difference) / 2 * inverse_length;
    const R inverse_cosine = inverse_root(cosine_square);
    const R signed_half = copysign(R{0.5}, half_difference);
    const R norms = first * second;
    cosine = cosine_square * inverse_cosine;
    sine = cross * signed_half * inverse_length * inverse_cosine;
    is_due =
        all_of(first >= least, second >= least, cross_square > kOrthogonalCosine * kOrthogonalCosine * norms);
    is_small = all_of(cross_square <= kUlp * norms, square(sine) <= kUlp);
  }
};

/// A lane has this many entries of a short column.
inline constexpr int kShortEntries = 4;

/// With `kIsShort`, both X's and Q's columns are short. Otherwise there is no Q.
template <class Team, bool kIsShort>
class Jacobi {
  using T = typename Team::T;
  using R = Real<T>;
  static constexpr int kPackSize = Pack<T>::kSize;

 public:
  /// Q may have no rows. `column_at(place)` lines the columns up.
  template <class ColumnAt>
  __device__ Jacobi(const Team& team, const Panel<T>& x, const Panel<T>& q, const ColumnAt& column_at)
      : team_(team), count_(x.columns), x_(x, team.lane), q_(q, team.lane) {
    const auto at = [&](int place) { return place < count_ ? column_at(place) : kNobody; };
    own_ = at(team.own(1));
    left_ = own_ == kNobody ? kNobody : at(team.own(0));
    right_ = at(team.own(1) + 1);
  }

  /// Tells whether it converged. X and Q end with their columns in the same new order.
  [[nodiscard]] __device__ bool run(int most_sweeps) {
    x_.take(own_);
    if constexpr (kIsShort) q_.take(own_);
    // Any `count_` rounds in a row make a sweep, so it ends that many after the last one that moved a column.
    int& unsettled_rounds = team_.header->unsettled_sweeps;
    int turn = 0;
    int end = count_ > 1 ? count_ : 0;
    for (;;) {
      const int own_rounds = min(end, most_sweeps * count_) - turn;
      const int rounds = __reduce_max_sync(0xffffffffU, own_rounds);
      if (rounds == 0) break;
      int moved_before = 0;
#pragma unroll 1
      for (int round = 1; round <= rounds; ++round) {
        const int guest = round > own_rounds ? kNobody : (turn + round) % 2 == 1 ? left_ : right_;
        if (orthogonalize(guest)) moved_before = turn + round;
        __syncthreads();
      }
      turn += own_rounds;
      if (moved_before > 0 && team_.lane == 0) atomicMax(&unsettled_rounds, moved_before);
      __syncthreads();
      if (count_ > 1) end = unsettled_rounds + count_;
    }
    x_.give_back(own_);
    if constexpr (kIsShort) {
      q_.receive(late_.guest);
      q_.exchange(late_, own_);
      q_.give_back(own_);
    }
    __syncthreads();
    return turn == end;
  }

 private:
  static constexpr int kNobody = -1;

  /// A rotation after which the two columns change places. Without a guest it is a quarter turn, which keeps
  /// the own one where it is.
  struct Exchange {
    R cosine = 0;
    T sine = number<T>(1);
    int guest = kNobody;

    __device__ void operator()(Pack<T>& own, Pack<T>& other) const {
#pragma unroll
      for (int e = 0; e < kPackSize; ++e) {
        const T leaving = own.at[e] * cosine;
        own.at[e] = sine * own.at[e] + other.at[e] * cosine;
        other.at[e] = add_product(leaving, -conjugate(sine), other.at[e]);
      }
    }
  };

  struct Gram {
    R own = 0;
    R guest = 0;
    T cross{};

    __device__ void add(Pack<T> of_own, Pack<T> of_guest) {
#pragma unroll
      for (int e = 0; e < kPackSize; ++e) {
        own = add_square(own, of_own.at[e]);
        guest = add_square(guest, of_guest.at[e]);
        cross = add_product(cross, conjugate(of_own.at[e]), of_guest.at[e]);
      }
    }
  };

  /// A lane's part of the slot's own column and of its guest. Rows that registers cannot hold stay in the
  /// panel.
  class Pair {
    static constexpr int kShortPacks = kShortEntries / kPackSize;
    static constexpr int kHeld = kIsShort ? kShortPacks : std::min(8, 4 * kShortPacks);
    static constexpr bool kHasRest = !kIsShort && kHeld * kPackSize * Team::kLanes < kLargestExtent;

   public:
    __device__ Pair(const Panel<T>& panel, int lane)
        : first_(panel.column(0) + lane),
          stride_(panel.stride / kPackSize),
          all_packs_(panel.packs()),
          packs_(all_packs_ - lane) {}

    __device__ void take(int own) { load(own_, own); }
    __device__ void receive(int guest) { load(guest_, guest); }

    __device__ void give_back(int own) const {
      each([&](int i) {
        if (has(i, own)) at(i, own) = own_[i];
      });
    }

    [[nodiscard]] __device__ Gram gram(int own, int guest) const {
      Gram part;
      each([&](int i) { part.add(own_[i], guest_[i]); });
#pragma unroll 2
      for (int i = kHeld; kHasRest && has(i, guest); ++i) part.add(at(i, own), at(i, guest));
      return {sum_over_group<Team::kLanes>(part.own), sum_over_group<Team::kLanes>(part.guest),
              sum_over_group<Team::kLanes>(part.cross)};
    }

    __device__ void exchange(const Exchange& how, int own) {
      each([&](int i) {
        how(own_[i], guest_[i]);
        if (has(i, how.guest)) at(i, how.guest) = guest_[i];
      });
#pragma unroll 1
      for (int i = kHeld; kHasRest && has(i, how.guest); ++i) {
        Pack<T> packs[2] = {at(i, own), at(i, how.guest)};
        how(packs[0], packs[1]);
        at(i, own) = packs[0];
        at(i, how.guest) = packs[1];
      }
    }

   private:
    /// Visits the packs in registers, up to the first short column's worth that no lane has.
    template <class Visit>
    __device__ void each(const Visit& visit) const {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        if (i > 0 && i % kShortPacks == 0 && i * Team::kLanes >= all_packs_) break;
        visit(i);
      }
    }

    [[nodiscard]] __device__ bool has(int i, int column) const {
      return i * Team::kLanes < (column == kNobody ? 0 : packs_);
    }
    [[nodiscard]] __device__ Pack<T>& at(int i, int column) const {
      return (first_ + column * stride_)[i * Team::kLanes];
    }

    __device__ void load(Pack<T> (&to)[kHeld], int column) const {
      each([&](int i) {
        if (has(i, column)) to[i] = at(i, column);
      });
    }

    Pack<T>* first_;
    int stride_;
    int all_packs_;
    int packs_;  // from this lane's first to the columns' end
    Pack<T> own_[kHeld]{};
    Pack<T> guest_[kHeld]{};
  };

  /// Tells whether the rotation was large enough to disturb other pairs.
  [[nodiscard]] __device__ bool orthogonalize(int guest) {
    x_.receive(guest);
    if constexpr (kIsShort) q_.receive(late_.guest);
    const Gram gram = x_.gram(own_, guest);
    if constexpr (kIsShort) q_.exchange(late_, own_);

    const PairAngle<T> angle(gram.own, gram.guest, gram.cross, Range<R>::kLeastRotated);
    const bool plays = guest != kNobody;
    const bool rotates = all_of(plays, angle.is_due);
    late_ = {rotates ? angle.cosine : R(plays ? 1 : 0), rotates ? angle.sine : number<T>(plays ? 0 : 1),
             guest};
    x_.exchange(late_, own_);
    return all_of(rotates, !angle.is_small);
  }

  const Team& team_;
  int count_;
  Pair x_;
  Pair q_;
  // The panels' columns for the slot's place, and for those on either side.
  int own_;
  int left_;
  int right_;
  Exchange late_{};  // the last round's, which Q has yet to get
};

}  // namespace nearlight::linalg::small
