// A block of queries sees one run of blocks, which ends at itself. Those from `whole` on, but itself, it sees
// in full. So both lists follow from two numbers.
#include "kit/gpu/row.cuh"
#include "kit/gpu/segment.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto documents = call.input<int, 2>(0);
  const int size = int_input(call, 1);
  const auto partial_counts = call.output<int, 2>(0);
  const auto partial_blocks = call.output<int, 3>(1);
  const auto full_counts = call.output<int, 2>(2);
  const auto full_blocks = call.output<int, 3>(3);
  const int blocks = extent(full_counts, 1);
  for_rows<4>(call, full_counts.size(), blocks, 0, [=] __device__(Row<4> & row) {
    const int* const numbers = &documents(row.index / blocks, 0);
    const auto first_of = [&](int block) { return numbers[Index{block} * size]; };
    const auto last_of = [&](int block) { return numbers[(Index{block + 1} * size) - 1]; };
    const int own = row.index % blocks;
    const int document = first_of(own);
    const bool is_one_document = last_of(own) == document;
    const int seen = first_where(own, [&](int block) { return last_of(block) >= document; });
    const int whole = is_one_document ? seen + (first_of(seen) == document ? 0 : 1) : own;
    if (row.leads()) {
      partial_counts[row.index] = whole - seen + 1;
      full_counts[row.index] = own - whole;
    }
    const auto in_part = [&](int block) {
      if (block == whole) return own;
      return block < whole ? block : -1;
    };
    row.each([&](auto at) {
      at.store(row.of(partial_blocks), map(in_part, at.columns() + seen));
      at.store(row.of(full_blocks),
               map([&](int block) { return block < own ? block : -1; }, at.columns() + whole));
    });
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
