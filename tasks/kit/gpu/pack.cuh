// A few neighbouring elements: as they are stored, and as numbers in registers with elementwise arithmetic.
#pragma once

#include "kit/gpu/arguments.cuh"
#include "kit/gpu/ptx.cuh"

namespace nearlight::kit {

template <typename V, int Width>
struct Pack {
  V values[Width];

  __device__ V& operator[](int at) { return values[at]; }
  __device__ const V& operator[](int at) const { return values[at]; }
};

template <int Width>
using Floats = Pack<float, Width>;

template <typename V>
inline constexpr int kWidthOf = 0;
template <typename V, int Width>
inline constexpr int kWidthOf<Pack<V, Width>> = Width;

template <typename V>
__device__ auto element(const V& value, [[maybe_unused]] int at) {
  if constexpr (kWidthOf<V> > 0) {
    return value[at];
  } else {
    return value;
  }
}

/// The pack of `function(0)`, `function(1)` and so on.
template <int Width, typename Function>
__device__ auto pack_of(Function function) {
  Pack<decltype(function(0)), Width> pack;
#pragma unroll
  for (int at = 0; at < Width; ++at) pack[at] = function(at);
  return pack;
}

/// Elementwise, over packs of one width and single numbers.
template <typename Function, typename... Arguments>
__device__ auto map(Function function, const Arguments&... arguments) {
  constexpr int kWidth = (kWidthOf<Arguments> | ...);
  Pack<decltype(function(element(arguments, 0)...)), kWidth> pack;
#pragma unroll
  for (int at = 0; at < kWidth; ++at) pack[at] = function(element(arguments, at)...);
  return pack;
}

template <typename A, typename B>
using IfAnyPack = std::enable_if_t<(kWidthOf<A> + kWidthOf<B> > 0), int>;

template <typename A, typename B, IfAnyPack<A, B> = 0>
__device__ auto operator+(A a, B b) {
  return map([](auto x, auto y) { return x + y; }, a, b);
}

template <typename A, typename B, IfAnyPack<A, B> = 0>
__device__ auto operator-(A a, B b) {
  return map([](auto x, auto y) { return x - y; }, a, b);
}

template <typename A, typename B, IfAnyPack<A, B> = 0>
__device__ auto operator*(A a, B b) {
  return map([](auto x, auto y) { return x * y; }, a, b);
}

template <typename V, int Width, typename Function>
__device__ V fold(const Pack<V, Width>& pack, Function function) {
  V result = pack[0];
#pragma unroll
  for (int at = 1; at < Width; ++at) result = function(result, pack[at]);
  return result;
}

template <typename V, int Width>
__device__ V sum_of(const Pack<V, Width>& pack) {
  return fold(pack, [](V a, V b) { return a + b; });
}

template <int Width>
__device__ float max_of(const Floats<Width>& pack) {
  return fold(pack, [](float a, float b) { return fmaxf(a, b); });
}

template <int Width>
__device__ float magnitude_of(const Floats<Width>& pack) {
  return max_of(map([](float x) { return fabsf(x); }, pack));
}

/// Whole words, which the compiler leaves alone until they are used. So loads stay in flight together.
template <typename T, int Width>
struct alignas(sizeof(T) * Width < 16 ? (sizeof(T) * Width + 3) / 4 * 4 : 16) Stored {
  static constexpr int kBytes = static_cast<int>(sizeof(T)) * Width;
  static constexpr int kWords = (kBytes + 3) / 4;
  static constexpr int kAlignment = kBytes < 16 ? kBytes : 16;

  unsigned words[kWords];

  /// A float, or an int for integers and flags.
  __device__ auto operator[](int at) const {
    const unsigned word = words[at * sizeof(T) / 4];
    const unsigned bits = word >> (8 * (at * sizeof(T) % 4));
    if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(word);
    } else if constexpr (std::is_same_v<T, Bfloat16>) {
      return __uint_as_float(at % 2 == 0 ? word << 16U : word & 0xFFFF0000U);
    } else if constexpr (std::is_same_v<T, Half>) {
      return ptx::float_of_half(bits);
    } else if constexpr (std::is_same_v<T, bool>) {
      return static_cast<int>(bits & 1U);
    } else {
      return static_cast<int>(static_cast<T>(bits));
    }
  }
};

template <typename T, int Width>
__device__ auto widened(const Stored<T, Width>& stored) {
  return pack_of<Width>([&](int at) { return stored[at]; });
}

/// Floats round to nearest, and integers keep their low bits.
template <typename T, typename V, int Width>
__device__ Stored<T, Width> narrowed(const Pack<V, Width>& pack) {
  Stored<T, Width> stored{};
#pragma unroll
  for (int at = 0; at < Width; ++at) {
    unsigned& word = stored.words[at * sizeof(T) / 4];
    [[maybe_unused]] const V next = pack[(at + 1) % Width];
    if constexpr (std::is_same_v<T, float>) {
      word = __float_as_uint(pack[at]);
    } else if constexpr (std::is_same_v<T, Bfloat16>) {
      if (at % 2 == 0) word = ptx::bfloat16_pair(pack[at], next);
    } else if constexpr (std::is_same_v<T, Half>) {
      if (at % 2 == 0) word = ptx::half_pair(pack[at], next);
    } else {
      word |= static_cast<unsigned>(static_cast<std::make_unsigned_t<T>>(pack[at]))
              << (8 * (at * sizeof(T) % 4));
    }
  }
  return stored;
}

template <typename T, int Width>
__device__ float max_of(const Stored<T, Width>& stored) {
  if constexpr (std::is_same_v<T, Bfloat16> && Width > 2) {
    Stored<T, 2> pair{{stored.words[0]}};
#pragma unroll
    for (int at = 1; at < Width / 2; ++at)
      pair.words[0] = ptx::larger_bfloat16s(pair.words[0], stored.words[at]);
    return fmaxf(pair[0], pair[1]);
  } else {
    return max_of(widened(stored));
  }
}

template <int Bytes>
using AccessOf = std::conditional_t<
    Bytes == 16, uint4,
    std::conditional_t<
        Bytes == 8, uint2,
        std::conditional_t<Bytes == 4, unsigned, std::conditional_t<Bytes == 2, std::uint16_t, Byte>>>>;

/// The address must be a multiple of the pack's size, or of 16. So must those of `load` and `store`.
template <int Width, typename T>
__device__ Stored<T, Width> fetch(const T* from) {
  using Result = Stored<T, Width>;
  const auto* const accesses = reinterpret_cast<const AccessOf<Result::kAlignment>*>(from);
  Result stored;
  if constexpr (Result::kBytes <= 4) {
    stored.words[0] = *accesses;
  } else if constexpr (Result::kBytes == 8) {
    const uint2 pair = *accesses;
    stored = {{pair.x, pair.y}};
  } else {
#pragma unroll
    for (int at = 0; at < Result::kWords; at += 4) {
      const uint4 four = accesses[at / 4];
      stored.words[at] = four.x;
      stored.words[at + 1] = four.y;
      stored.words[at + 2] = four.z;
      stored.words[at + 3] = four.w;
    }
  }
  return stored;
}

template <int Width, typename T>
__device__ auto load(const T* from) {
  return widened(fetch<Width>(from));
}

/// To global memory.
template <typename T, int Width>
__device__ void store(T* to, const Stored<T, Width>& stored) {
  using Given = Stored<T, Width>;
  using Access = AccessOf<Given::kAlignment>;
  auto* const accesses = reinterpret_cast<Access*>(to);
  const unsigned* const words = stored.words;
  if constexpr (Given::kBytes <= 4) {
    *accesses = static_cast<Access>(words[0]);
  } else if constexpr (Given::kBytes == 8) {
    ptx::store_global(accesses, make_uint2(words[0], words[1]));
  } else {
#pragma unroll
    for (int at = 0; at < Given::kWords; at += 4)
      ptx::store_global(accesses + (at / 4),
                        make_uint4(words[at], words[at + 1], words[at + 2], words[at + 3]));
  }
}

template <typename T, typename V, int Width>
__device__ void store(T* to, const Pack<V, Width>& pack) {
  store(to, narrowed<T>(pack));
}

}  // namespace nearlight::kit
