#pragma once

#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "nearlight/runtime.hpp"
#include "nearlight/tensor.hpp"

namespace nearlight::test {

using Bytes = std::vector<std::uint8_t>;

/// A layout, whose lowest element lies `offset` elements into its memory.
struct Strided {
  Dims shape{};
  Dims strides{};
  std::int64_t offset = 0;
};

/// The row-major layout of `shape`, seen with its axes in `order`.
Strided permuted(const Dims& shape, const Dims& order);

/// Axes in any order, now and then padded, spaced or reversed, and if `may_repeat` with a stride of 0.
Strided random_layout(const Dims& shape, bool may_repeat, std::mt19937& random);

/// A view into random memory that ends with its highest element, and the bytes that this memory should hold.
class StridedArray {
 public:
  StridedArray(Device device, DType dtype, const Strided& layout);

  [[nodiscard]] const TensorView& view() const { return view_; }

  /// What a copy from `source`, of the same shape, should do.
  void expect_copy_of(const StridedArray& source);
  void expect_all(const Bytes& element);

  /// Empty if all of the memory, gaps included, is as expected.
  [[nodiscard]] std::string first_difference() const;

 private:
  [[nodiscard]] std::size_t byte_of(std::int64_t element) const;

  Bytes expected_;
  Buffer memory_;
  TensorView view_;
  std::int64_t first_ = 0;
};

}  // namespace nearlight::test
