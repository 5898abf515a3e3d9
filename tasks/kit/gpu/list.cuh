// The list skeleton, for tensors of any sizes that lie end to end. The buffer is cut at every tensor's start
// and at every multiple of a fixed size, and a block takes each chunk as a row.
#pragma once

#include "kit/gpu/row.cuh"
#include "kit/gpu/segment.cuh"

namespace nearlight::kit {

/// A tensor's chunks have the numbers from `first` to `last`. Some may be empty.
struct Chunk {
  int number;
  int first;
  int last;
};

namespace detail {

inline constexpr int kChunkWidth = 4;
inline constexpr int kChunkTurns = 2;
inline constexpr int kChunkElements = kBlockThreads * kChunkWidth * kChunkTurns;

template <typename Body>
__global__ void __launch_bounds__(kBlockThreads) chunks_kernel(Array<int, 1> offsets, Body body) {
  const auto first_chunk = [&](int tensor) { return (offsets[tensor] / kChunkElements) + tensor; };
  const auto number = static_cast<int>(blockIdx.x);
  const int tensor =
      first_where(static_cast<int>(offsets.size()) - 1, [&](int at) { return first_chunk(at) > number; }) - 1;
  const int start = (number - tensor) * kChunkElements;
  Row<kChunkWidth> row({1, 0, kBlockThreads, 1, kChunkTurns, true}, 0);
  row.narrow_to(max(offsets[tensor], start), min(offsets[tensor + 1], start + kChunkElements));
  body(row, Chunk{number, first_chunk(tensor), first_chunk(tensor + 1) - 1});
}

}  // namespace detail

/// Of a buffer of `total` elements.
inline Index count_chunks(Array<int, 1> offsets, Index total) {
  return offsets.size() > 1 ? (total / detail::kChunkElements) + offsets.size() - 1 : 0;
}

/// `body(row, chunk)` with a `Row<4>` whose columns count from the buffer's start. `kept_bytes` is what it
/// keeps of one element.
template <typename Body>
void for_chunks(const Call& call, Array<int, 1> offsets, Index total, int kept_bytes, Body body) {
  count_as_int(total + detail::kChunkElements);
  launch_grid(call, {count_chunks(offsets, total), kBlockThreads, detail::kChunkElements * kept_bytes},
              detail::chunks_kernel<Body>, offsets, body);
}

}  // namespace nearlight::kit
