// The map skeleton: a function for each item, pack or block, in any order.
#pragma once

#include "kit/gpu/functions.cuh"
#include "kit/gpu/grid.cuh"

namespace nearlight::kit {

inline constexpr int kBlockThreads = 256;

/// Divides numbers from 0 to 2^31 - 1 by a product and a shift.
class Divisor {
 public:
  explicit Divisor(Index divisor) : divisor_(divisor > 0 ? count_as_int(divisor) : 1) {
    while ((Index{1} << shift_) < divisor_) ++shift_;
    factor_ = static_cast<unsigned>(((((Index{1} << shift_) - divisor_) << 32U) / divisor_) + 1);
  }

  [[nodiscard]] __device__ int quotient(int value) const {
    const auto bits = static_cast<unsigned>(value);
    return static_cast<int>((__umulhi(bits, factor_) + bits) >> shift_);
  }
  [[nodiscard]] __device__ int remainder(int value) const { return value - (quotient(value) * divisor_); }

 private:
  int divisor_;
  unsigned shift_ = 0;
  unsigned factor_ = 0;
};

/// A whole, aligned pack within three nested loops.
template <int Width>
struct Spot {
  static constexpr int kWidth = Width;

  int outer;
  int middle;
  int column;

  template <typename T>
  __device__ Stored<T, Width> fetch(const T* row) const {
    return kit::fetch<Width>(row + column);
  }
  template <typename T>
  __device__ auto load(const T* row) const {
    return kit::load<Width>(row + column);
  }
  template <typename T, typename Values>
  __device__ void store(T* row, const Values& values) const {
    kit::store(row + column, values);
  }
};

namespace detail {

template <int Threads, typename Body>
__global__ void __launch_bounds__(Threads) blocks_kernel(Body body) {
  body(static_cast<int>(blockIdx.x), static_cast<int>(threadIdx.x));
}

template <typename Body>
__global__ void __launch_bounds__(kBlockThreads) items_kernel(int count, Body body) {
  const unsigned item = (blockIdx.x * blockDim.x) + threadIdx.x;
  if (item < static_cast<unsigned>(count)) body(static_cast<int>(item));
}

template <int Turns, typename Read, typename Write>
__global__ void __launch_bounds__(kBlockThreads) ahead_kernel(int count, Read read, Write write) {
  const int first = static_cast<int>((blockIdx.x * kBlockThreads * Turns) + threadIdx.x);
  const auto held =
      pack_of<Turns>([&](int turn) { return read(min(first + (turn * kBlockThreads), count - 1)); });
#pragma unroll
  for (int turn = 0; turn < Turns; ++turn) {
    if (const int item = first + (turn * kBlockThreads); item < count) write(item, held[turn]);
  }
}

template <int Width, typename Body>
struct AtSpots {
  Divisor middles;
  Divisor packs;
  Body body;

  __device__ void operator()(int item) const {
    const int row = packs.quotient(item);
    body(Spot<Width>{middles.quotient(row), middles.remainder(row), Width * packs.remainder(item)});
  }
};

}  // namespace detail

/// `body(block, thread)`, for kernels that lay out their own work.
template <int Threads = kBlockThreads, typename Body>
void for_blocks(const Call& call, Index blocks, Body body) {
  launch_grid(call, {blocks, Threads}, detail::blocks_kernel<Threads, Body>, body);
}

/// `body(item)`. Neighbouring items are neighbouring lanes.
template <typename Body>
void for_items(const Call& call, Index count, Body body) {
  const int threads = count < 32768 ? 64 : 128;  // little work is spread over more of the GPU
  launch_grid(call, {ceil_div(count, threads), threads}, detail::items_kernel<Body>, count_as_int(count),
              body);
}

/// `write(item, read(item))`, where an item reads too few bytes to keep the memory busy. A thread reads for
/// `Turns` items before it writes any.
template <int Turns, typename Read, typename Write>
void for_items_ahead(const Call& call, Index count, Read read, Write write) {
  const Index blocks = ceil_div(count, kBlockThreads * Turns);
  count_as_int(blocks * kBlockThreads * Turns);
  launch_grid(call, {blocks, kBlockThreads}, detail::ahead_kernel<Turns, Read, Write>,
              static_cast<int>(count), read, write);
}

/// `body(spot)` with a `Spot<Width>`; or with a `Spot<1>` unless `grain` and the inner extent divide by it.
template <int Width, typename Body>
void for_packs(const Call& call, Extent loops, Body body, int grain = Width) {
  if constexpr (Width > 1) {
    if (loops.inner % Width != 0 || grain % Width != 0) {
      for_packs<1>(call, loops, body);
      return;
    }
  }
  const Index packs = loops.inner / Width;
  for_items(call, loops.outer * loops.middle * packs,
            detail::AtSpots<Width, Body>{Divisor(loops.middle), Divisor(packs), body});
}

}  // namespace nearlight::kit
