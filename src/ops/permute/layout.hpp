// A strided copy reduced to its essence: the fewest axes, and the widest words that it can move.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>
#include <utility>

#include "nearlight/tensor.hpp"

namespace nearlight::permutation {

inline constexpr int kWidestWord = 16;

/// A tensor has under 2⁶⁰ elements, and so as many axes longer than 1; its elements' bytes make one more.
inline constexpr int kMostAxes = 60;

/// Strides count bytes.
struct Axis {
  std::int64_t extent = 1;
  std::int64_t to_stride = 0;
  std::int64_t from_stride = 0;
};

struct Layout {
  std::byte* to = nullptr;
  const std::byte* from = nullptr;
  int width = 1;  ///< of a word: a power of two that divides both addresses and every stride
  int rank = 0;
  std::array<Axis, kMostAxes> axes{};  ///< by `to_stride`, which is positive and rises

  [[nodiscard]] std::span<const Axis> used_axes() const {
    return {axes.data(), static_cast<std::size_t>(rank)};
  }
  [[nodiscard]] std::int64_t words() const;
};

/// The tensors are checked, and not empty.
Layout simplify(const TensorView& to, const TensorView& from);

/// Cuts the outermost axis in two. The layout has at least one.
std::pair<Layout, Layout> halve(const Layout& layout);

/// The numbers of the axes, from the closest in the source to the farthest, and then those that repeat it.
using AxisOrder = std::array<int, kMostAxes>;
AxisOrder source_order(const Layout& layout);

/// A box of at most `most_words` that makes the runs long on both sides; the destination's are about `aspect`
/// times the source's. It holds at most two axes in part: on each side, the first that is not whole.
using TileExtents = std::array<std::int64_t, kMostAxes>;
TileExtents grow_tile(const Layout& layout, const AxisOrder& by_source, std::int64_t most_words,
                      double aspect);

/// A fill's element, repeated.
struct alignas(kWidestWord) Pattern {
  std::array<std::byte, kWidestWord> bytes{};
};

/// Calls `function(std::integral_constant<int, width>)`.
template <class Function>
void with_width(int width, const Function& function) {
  switch (width) {
    case 1:
      return function(std::integral_constant<int, 1>());
    case 2:
      return function(std::integral_constant<int, 2>());
    case 4:
      return function(std::integral_constant<int, 4>());
    case 8:
      return function(std::integral_constant<int, 8>());
    default:
      return function(std::integral_constant<int, kWidestWord>());
  }
}

}  // namespace nearlight::permutation
