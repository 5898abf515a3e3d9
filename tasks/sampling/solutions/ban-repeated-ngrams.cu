// A thread tries the n-grams that start at a few places, a block's width apart.
#include "kit/gpu/map.cuh"

using namespace nearlight::kit;

namespace {

constexpr int kTurns = 8;

void solve(Call& call) {
  const auto history = call.input<int, 2>(0);
  const auto lengths = call.input<int, 1>(1);
  const int size = int_input(call, 2);
  const auto logits = call.output<Bfloat16, 2>(0);
  const int pieces = nearlight::ceil_div(extent(history, 1), kTurns * kBlockThreads);
  for_blocks(call, history.shape[0] * pieces, [=] __device__(int block, int thread) {
    const int sequence = block / pieces;
    const int* const text = &history(sequence, 0);
    const int tail = lengths[sequence] - (size - 1);
    const int first = (block % pieces * kTurns * kBlockThreads) + thread;
    if (first >= tail) return;
    auto repeats = pack_of<kTurns>([&](int turn) { return first + (turn * kBlockThreads) < tail; });
    for (int at = 0; at < size - 1; ++at) {
      const auto tokens = pack_of<kTurns>(
          [&](int turn) { return repeats[turn] ? text[first + (turn * kBlockThreads) + at] : 0; });
      const int wanted = text[tail + at];
      repeats = map([&](bool so_far, int token) { return so_far && token == wanted; }, repeats, tokens);
    }
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (repeats[turn]) logits(sequence, text[first + (turn * kBlockThreads) + size - 1]) = -INFINITY;
    }
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
