// Every warp takes the same number of tokens, whatever the lengths. A thread writes four neighbours at a
// time, and searches the offsets only when it has left its sequence.
#include "kit/launch.cuh"

using namespace nearlight::kit;

namespace {

constexpr int kThreads = 256;
constexpr int kTurns = 8;
constexpr int kPerStore = 4;
constexpr int kPerWarp = kLanes * kPerStore * kTurns;

struct Sequence {
  int number = 0;
  int begin = 0;
  int end = 0;

  __device__ void advance_to(int token, const Array<Int32, 1>& offsets) {
    if (token < end) return;
    for (auto high = static_cast<int>(offsets.size() - 1); high - number > 1;) {
      const int middle = number + ((high - number) / 2);
      (offsets[middle] <= token ? number : high) = middle;
    }
    begin = offsets[number];
    end = offsets[number + 1];
  }
};

__global__ void __launch_bounds__(kThreads)
    number_kernel(Array<Int32, 1> offsets, Int32* sequences, Int32* positions, int tokens) {
  const Index warp = ((Index{blockIdx.x} * kThreads) + threadIdx.x) / kLanes;
  const Index end = (warp + 1) * kPerWarp < tokens ? (warp + 1) * kPerWarp : tokens;
  Sequence sequence;
  for (Index first = (warp * kPerWarp) + (threadIdx.x % kLanes * kPerStore); first < end;
       first += kLanes * kPerStore) {
    const bool is_whole = first + kPerStore <= end;
    int numbers[kPerStore] = {};
    int places[kPerStore] = {};
#pragma unroll
    for (int i = 0; i < kPerStore; ++i) {
      if (!is_whole && first + i >= end) break;
      const int token = static_cast<int>(first) + i;
      sequence.advance_to(token, offsets);
      numbers[i] = sequence.number;
      places[i] = token - sequence.begin;
      if (is_whole) continue;
      sequences[token] = numbers[i];
      positions[token] = places[i];
    }
    if (!is_whole) return;
    *reinterpret_cast<int4*>(sequences + first) = {numbers[0], numbers[1], numbers[2], numbers[3]};
    *reinterpret_cast<int4*>(positions + first) = {places[0], places[1], places[2], places[3]};
  }
}

void solve(Call& call) {
  const auto sequences = call.output<Int32, 1>(0);
  const Index blocks = nearlight::ceil_div(sequences.size(), kThreads / kLanes * kPerWarp);
  launch(call, number_kernel, blocks, kThreads, call.input<Int32, 1>(0), sequences.data,
         call.output<Int32, 1>(1).data, count_as_int(sequences.size()));
}

}  // namespace

NEARLIGHT_ENTRY(solve)
