// Totals over the threads that share a piece of work: some lanes of a warp, a block, or a cluster of blocks.
// A total is of any type with a commutative `joined(a, b)`, whose default value is neutral. `Lanes::prefix`
// and `Team::over_warps` keep the threads' order, so for them it need not be commutative.
#pragma once

#include "kit/gpu/functions.cuh"

namespace nearlight::kit {

__device__ inline float joined(float a, float b) { return a + b; }
__device__ inline int joined(int a, int b) { return a + b; }

struct Largest {
  float value = kLowest;
};

__device__ inline Largest joined(Largest a, Largest b) { return {fmaxf(a.value, b.value)}; }

struct FirstLargest {
  float value = -INFINITY;
  int place = INT32_MAX;
};

__device__ inline FirstLargest joined(FirstLargest a, FirstLargest b) {
  return a.value > b.value || (a.value == b.value && a.place < b.place) ? a : b;
}

template <typename V, int Width>
__device__ Pack<V, Width> joined(const Pack<V, Width>& a, const Pack<V, Width>& b) {
  return pack_of<Width>([&](int at) { return joined(a[at], b[at]); });
}

/// Two totals for the barriers of one.
template <typename First, typename Second>
struct Both {
  First first{};
  Second second{};
};

template <typename First, typename Second>
__device__ Both<First, Second> joined(const Both<First, Second>& a, const Both<First, Second>& b) {
  return {joined(a.first, b.first), joined(a.second, b.second)};
}

template <typename V>
struct Prefix {
  V before;
  V total;
};

template <typename V>
using WordsOf = Pack<unsigned, sizeof(V) / 4>;

template <typename To, typename From>
__device__ To same_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

/// Neighbouring lanes, whose number is a power of two. All of them must make the same calls.
struct Lanes {
  int size;
  int lane;
  unsigned mask;

  __device__ explicit Lanes(int count)
      : size(count),
        lane(static_cast<int>(threadIdx.x) & (count - 1)),
        mask((kAllLanes >> (kLanes - count)) << ((threadIdx.x % kLanes) & ~(count - 1U))) {}

  /// `function(lanes)`. For a whole warp the compiler can unroll it, and need not check which lanes are
  /// there.
  template <typename Function>
  __device__ auto specialized(Function function) const {
    return size == kLanes ? function(Lanes(kLanes)) : function(*this);
  }

  template <typename V>
  [[nodiscard]] __device__ V from(const V& value, int source) const {
    return same_bits<V>(map([&](unsigned word) { return __shfl_sync(mask, word, source, size); },
                            same_bits<WordsOf<V>>(value)));
  }

  template <typename V>
  [[nodiscard]] __device__ V total(V value) const {
    return specialized([&](const Lanes& lanes) -> V {
      for (int step = 1; step < lanes.size; step *= 2) value = joined(value, lanes.from(value, lane ^ step));
      return value;
    });
  }

  [[nodiscard]] __device__ float largest(float value) const { return total(Largest{value}).value; }

  /// Over the first `count` lanes.
  template <typename V>
  [[nodiscard]] __device__ Prefix<V> prefix(V value, int count, int of_lane) const {
    for (int step = 1; step < count; step *= 2) {
      const V earlier = from(value, lane - step);
      if (lane >= step) value = joined(earlier, value);
    }
    const V before = from(value, of_lane - 1);
    return {of_lane == 0 ? V{} : before, from(value, count - 1)};
  }

  template <typename V>
  [[nodiscard]] __device__ Prefix<V> prefix(const V& value) const {
    return specialized([&](const Lanes& lanes) { return lanes.prefix(value, lanes.size, lane); });
  }

  /// Orders the lanes' stores.
  __device__ void sync() const { __syncwarp(mask); }
};

/// Here a "warp" is `lanes`, which is less than a warp in a team of under 32 threads.
class Team {
 public:
  /// `threads` is a power of two up to 32, or the whole block. `blocks` is the cluster's size.
  __device__ explicit Team(int threads, int blocks = 1)
      : lanes(min(threads, kLanes)),
        warps_(max(threads / kLanes, 1)),
        warp_(threads > kLanes ? static_cast<int>(threadIdx.x) / kLanes : 0),
        blocks_(blocks),
        block_(static_cast<int>(blockIdx.x) & (blocks - 1)) {}

  Lanes lanes;

  [[nodiscard]] __device__ int warp() const { return (block_ * warps_) + warp_; }
  [[nodiscard]] __device__ int size() const { return blocks_ * warps_ * lanes.size; }
  [[nodiscard]] __device__ int rank() const { return (warp() * lanes.size) + lanes.lane; }
  [[nodiscard]] __device__ bool leads() const { return rank() == 0; }

  /// Of a value that the lanes of each warp agree on.
  template <typename V>
  __device__ Prefix<V> over_warps(const V& value) {
    if (warps_ == 1 && blocks_ == 1) return {V{}, value};
    // Two boards take turns, so that one barrier is enough.
    __shared__ WordsOf<V> boards[2][kLanes + kMostBlocks];
    WordsOf<V>* const board = boards[exchanges_ % 2];
    if (lanes.lane == 0) board[warp_] = same_bits<WordsOf<V>>(value);
    __syncthreads();
    const Prefix<V> near = read<V>(board, warps_, warp_);
    const int exchange = exchanges_++;
    if (blocks_ == 1) return near;
    ptx::Mailbox& mailbox = mailbox_of(exchange);
    if (threadIdx.x == 0) mailbox.expect(blocks_ * static_cast<int>(sizeof(V)));
    if (warp_ == 0 && lanes.lane < blocks_) {
      const auto words = same_bits<WordsOf<V>>(near.total);
#pragma unroll
      for (int at = 0; at < kWidthOf<WordsOf<V>>; ++at)
        mailbox.send(&board[kLanes + block_][at], lanes.lane, words[at]);
    }
    mailbox.wait(exchange / 2);
    const Prefix<V> far = read<V>(board + kLanes, blocks_, block_);
    return {joined(far.before, near.before), far.total};
  }

  template <typename V>
  __device__ V total(const V& value) {
    return over_warps(lanes.total(value)).total;
  }

 private:
  static constexpr int kMostBlocks = 16;

  __device__ static ptx::Mailbox& mailbox_of(int exchange) {
    __shared__ ptx::Mailbox mailboxes[2];
    if (exchange == 0) {
      if (threadIdx.x == 0) {
        mailboxes[0].open();
        mailboxes[1].open();
      }
      __syncwarp();
      ptx::meet_cluster();
    }
    return mailboxes[exchange % 2];
  }

  template <typename V>
  __device__ static Prefix<V> read(const WordsOf<V>* board, int count, int own) {
    const Lanes all(kLanes);
    return all.prefix(same_bits<V>(board[min(all.lane, count - 1)]), count, own);
  }

  int warps_;
  int warp_;
  int blocks_;
  int block_;
  int exchanges_ = 0;
};

}  // namespace nearlight::kit
