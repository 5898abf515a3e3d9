// Whether strided arrays share memory. Each view has a stride for every axis and no negative extent.
#pragma once

#include <cstdint>
#include <optional>

#include "nearlight/tensor.hpp"

namespace nearlight {

/// The addresses from an array's lowest byte to just past its highest.
struct ByteRange {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  [[nodiscard]] bool empty() const { return begin == end; }
  [[nodiscard]] bool meets(ByteRange other) const {
    return !empty() && !other.empty() && begin < other.end && other.begin < end;
  }
};

/// Nothing if the array has more elements, or reaches further, than any memory does.
std::optional<ByteRange> byte_range(const TensorView& view);

/// Whether two elements of the array may be the same memory: no, if each stride clears all smaller axes.
bool overlaps_itself(const TensorView& view);

/// Whether the arrays have a byte in common. Interleaved ones, such as tiles of one matrix, do not. Strides
/// so tangled that the search would take long count as an overlap. Both must have a `byte_range`.
bool overlap(const TensorView& a, const TensorView& b);

}  // namespace nearlight
