#pragma once

#include "ops/linalg/small/team.cuh"

namespace nearlight::linalg::small {

/// A lane's part of a few columns. Its first four entries of each stay in registers, so that up to 32 rows
/// take neither a loop nor a branch. The rest are read again in each pass.
template <class Team, int Count>
class Strip {
  using T = typename Team::T;
  static constexpr int kHeld = 4 / Pack<T>::kSize;

 public:
  using Packs = Pack<T>[Count];

  /// Unless `wanted`, it holds zeros and touches no memory.
  __device__ Strip(const Panel<T>& panel, const int (&columns)[Count], int first_pack, bool wanted)
      : packs_(wanted ? panel.packs() - first_pack : 0) {
#pragma unroll
    for (int c = 0; c < Count; ++c) {
      columns_[c] = panel.column(columns[c]) + first_pack;
      stores_[c] = true;
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
#pragma unroll
      for (int c = 0; c < Count; ++c)
        held_[i][c] = i * Team::kLanes < packs_ ? columns_[c][i * Team::kLanes] : Pack<T>{};
    }
  }

  [[nodiscard]] __device__ Packs& front() { return held_[0]; }

  __device__ void store_only_if(int column, bool wanted) { stores_[column] = wanted; }

  /// Calls `visit(packs)` on every part.
  template <class Visit>
  __device__ void read(const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) visit(held_[i]);
#pragma unroll 1
    for (int p = kHeld * Team::kLanes; p < packs_; p += Team::kLanes) {
      Packs packs;
      load(p, packs);
      visit(packs);
    }
  }

  /// Calls `change(packs, is_front)` on the parts in registers, and stores them.
  template <class Change>
  __device__ void update_held(const Change& change) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      change(held_[i], i == 0);
      store(i * Team::kLanes, held_[i]);
    }
  }

  /// The same for the other parts.
  template <class Change>
  __device__ void update_rest(const Change& change) const {
#pragma unroll 1
    for (int p = kHeld * Team::kLanes; p < packs_; p += Team::kLanes) {
      Packs packs;
      load(p, packs);
      change(packs, false);
      store(p, packs);
    }
  }

 private:
  __device__ void load(int p, Packs& packs) const {
#pragma unroll
    for (int c = 0; c < Count; ++c) packs[c] = columns_[c][p];
  }

  __device__ void store(int p, const Packs& packs) const {
#pragma unroll
    for (int c = 0; c < Count; ++c) {
      if (stores_[c] && p < packs_) columns_[c][p] = packs[c];
    }
  }

  int packs_;  // from this lane's first to the columns' end
  Pack<T>* columns_[Count];
  bool stores_[Count];
  Packs held_[kHeld];
};

}  // namespace nearlight::linalg::small
