// Makes columns orthonormal that are nearly orthogonal. Each loses its parts along those ranked before it,
// and all do so at once. That doubles the digits to which they are orthogonal, with no barrier for each
// column.
#pragma once

#include "ops/linalg/small/team.cuh"

namespace nearlight::linalg::small {

/// For a team that has its block to itself.
template <class Team>
class GramSchmidt {
  using T = typename Team::T;
  using R = Real<T>;
  static constexpr int kPackSize = Pack<T>::kSize;
  static constexpr int kPacks = kLargestExtent / kFullLanes / kPackSize;

 public:
  /// With fewer bits of orthogonality, the passes gain too little.
  static constexpr int kLeastBits = 10;

  __device__ GramSchmidt(const Team& team, const Panel<T>& panel) : team_(team), panel_(panel) {}

  __device__ void run(int orthogonal_bits) const {
    constexpr int kBitsLostInSums = 4;
    bool are_units = false;
#pragma unroll 1
    for (int bits = orthogonal_bits; bits < std::numeric_limits<R>::digits; are_units = true) {
#pragma unroll 1
      for (int first = 0; first < panel_.columns; first += team_.call.layout.slots)
        mend(first + team_.slot, are_units);
      if (are_units) bits = 2 * bits - kBitsLostInSums;
    }
  }

 private:
  /// Calls `visit(i, pack)` on this lane's part of the column with this rank.
  template <class Visit>
  __device__ void each(int rank, const Visit& visit) const {
    Pack<T>* const packs = panel_.column(team_.notes[rank].ranked) + team_.lane;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (i % 4 == 0 && i * kFullLanes >= panel_.packs()) break;
      if (i * kFullLanes + team_.lane < panel_.packs()) visit(i, packs[i * kFullLanes]);
    }
  }

  /// Unless it `subtracts`, it only divides the column by its norm.
  __device__ void mend(int own_rank, bool subtracts) const {
    const int rank = min(own_rank, panel_.columns - 1);
    Pack<T> own[kPacks]{};
    each(rank, [&](int i, Pack<T> pack) { own[i] = pack; });
    const int earlier_in_warp = subtracts ? __reduce_max_sync(0xffffffffU, rank) : 0;
#pragma unroll 1
    for (int earlier = 0; earlier < earlier_in_warp; ++earlier) {
      T part{};
      each(earlier, [&](int i, Pack<T> pack) {
#pragma unroll
        for (int e = 0; e < kPackSize; ++e) part = add_product(part, conjugate(pack.at[e]), own[i].at[e]);
      });
      const T factor = sum_over_group<kFullLanes>(earlier < rank ? -part : T{});
      each(earlier, [&](int i, Pack<T> pack) {
#pragma unroll
        for (int e = 0; e < kPackSize; ++e) own[i].at[e] = add_product(own[i].at[e], factor, pack.at[e]);
      });
    }
    R squares = 0;
#pragma unroll
    for (const Pack<T>& pack : own) {
#pragma unroll
      for (const T& entry : pack.at) squares = add_square(squares, entry);
    }
    const R inverse_norm = inverse_root(sum_over_group<kFullLanes>(squares));
    __syncthreads();
    if (own_rank == rank) {
      each(rank, [&](int i, Pack<T>& pack) {
#pragma unroll
        for (int e = 0; e < kPackSize; ++e) pack.at[e] = own[i].at[e] * inverse_norm;
      });
    }
    __syncthreads();
  }

  const Team& team_;
  Panel<T> panel_;
};

}  // namespace nearlight::linalg::small
