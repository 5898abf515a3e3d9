// Every entry of the table writes one result: its page, or a -1 behind all pages.
#include "kit/gpu/map.cuh"
#include "kit/gpu/row.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto table = call.input<int, 2>(0);
  const auto lengths = call.input<int, 1>(1);
  const Divisor size(int_input(call, 2));
  const auto offsets = call.output<int, 1>(0);
  const auto pages = call.output<int, 1>(1);
  const auto last_lengths = call.output<int, 1>(2);
  const int sequences = extent(table, 0);
  const int most = extent(table, 1);
  for_rows<4>(call, 1, sequences, 4, [=] __device__(Row<4> & row) {
    const auto tokens = row.keep(lengths.data, 1);
    if (row.leads()) offsets[0] = 0;
    row.scan(
        [&](auto at) { return map([&](int length) { return size.quotient(length - 1) + 1; }, tokens(at)); },
        [&](auto at, auto ends) {
          at.store(offsets.data + 1, ends);
          at.store(last_lengths.data,
                   map([&](int length) { return size.remainder(length - 1) + 1; }, tokens(at)));
        });
  });
  constexpr int kTurns = 8;
  const int pieces = nearlight::ceil_div(most, kTurns * kBlockThreads);
  for_blocks(call, Index{sequences} * pieces, [=] __device__(int block, int thread) {
    const int sequence = block / pieces;
    const int start = offsets[sequence];
    const int count = offsets[sequence + 1] - start;
    const Index spare = offsets[sequences] + (Index{sequence} * most) - start - count;
    const auto column = [&](int turn) {
      return (((block % pieces * kTurns) + turn) * kBlockThreads) + thread;
    };
    const auto held =
        pack_of<kTurns>([&](int turn) { return column(turn) < count ? table(sequence, column(turn)) : -1; });
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (column(turn) < most) pages[(column(turn) < count ? start : spare) + column(turn)] = held[turn];
    }
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
