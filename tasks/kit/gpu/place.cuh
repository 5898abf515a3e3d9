// A pack's columns in a row that may start and end anywhere. What is whole and aligned moves in one access.
#pragma once

#include "kit/gpu/pack.cuh"

namespace nearlight::kit {

template <int Width>
struct Place {
  int column;  // of the first element
  int begin;   // only the columns from here to `end` exist
  int end;
  int slot = 0;  // among the packs that a block keeps of a row

  [[nodiscard]] __device__ bool is_whole() const { return column >= begin && column + Width <= end; }
  [[nodiscard]] __device__ bool has(int at) const { return column + at >= begin && column + at < end; }
  [[nodiscard]] __device__ Pack<int, Width> columns() const {
    return pack_of<Width>([&](int at) { return column + at; });
  }

  /// With `filler` in the columns that do not exist.
  template <typename V>
  [[nodiscard]] __device__ Pack<V, Width> masked(const Pack<V, Width>& pack, V filler = {}) const {
    if (is_whole()) return pack;
    return pack_of<Width>([&](int at) { return has(at) ? pack[at] : filler; });
  }

  /// With `amount` added in one column of the row.
  [[nodiscard]] __device__ Floats<Width> added_at(const Floats<Width>& pack, int target, float amount) const {
    if (static_cast<unsigned>(target - column) >= Width) return pack;
    return pack_of<Width>([&](int at) { return column + at == target ? pack[at] + amount : pack[at]; });
  }

  template <typename T>
  __device__ Stored<T, Width> fetch(const T* row, T filler = {}) const {
    return is_one_access(row) ? kit::fetch<Width>(row + column) : gathered(row, filler);
  }

  template <typename T>
  __device__ auto load(const T* row) const {
    return widened(fetch(row));
  }

  /// Into shared memory, where it is once the thread has waited for its copies.
  template <typename T>
  __device__ void copy(Stored<T, Width>* to, const T* row, T filler = {}) const {
    constexpr int kStep = Stored<T, Width>::kAlignment;
    if (is_one_access(row)) {
#pragma unroll
      for (int byte = 0; byte < Stored<T, Width>::kBytes; byte += kStep)
        ptx::copy_async<kStep>(to->words + (byte / 4), row + column + (byte / sizeof(T)));
    } else {
      *to = gathered(row, filler);
    }
  }

  template <typename T>
  __device__ void store(T* row, const Stored<T, Width>& stored) const {
    using Bits = AccessOf<sizeof(T)>;
    if (is_one_access(row)) {
      kit::store(row + column, stored);
      return;
    }
    Bits* const to = reinterpret_cast<Bits*>(row) + column;
#pragma unroll
    for (int at = 0; at < Width; ++at) {
      if (has(at)) to[at] = static_cast<Bits>(stored.words[at * sizeof(T) / 4] >> (8 * (at * sizeof(T) % 4)));
    }
  }

  template <typename T, typename V>
  __device__ void store(T* row, const Pack<V, Width>& pack) const {
    store(row, narrowed<T>(pack));
  }

 private:
  template <typename T>
  __device__ bool is_one_access(const T* row) const {
    return is_whole() && reinterpret_cast<std::uintptr_t>(row + column) % Stored<T, Width>::kAlignment == 0;
  }

  template <typename T>
  __device__ Stored<T, Width> gathered(const T* row, T filler) const {
    using Bits = AccessOf<sizeof(T)>;
    Bits absent = 0;
    memcpy(&absent, &filler, sizeof(T));
    const Bits* const from = reinterpret_cast<const Bits*>(row) + column;
    Stored<T, Width> stored{};
#pragma unroll
    for (int at = 0; at < Width; ++at)
      stored.words[at * sizeof(T) / 4] |= unsigned{has(at) ? from[at] : absent} << (8 * (at * sizeof(T) % 4));
    return stored;
  }
};

}  // namespace nearlight::kit
