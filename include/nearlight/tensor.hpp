#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <vector>

#include "nearlight/device.hpp"
#include "nearlight/dtype.hpp"

namespace nearlight {

/// A shape or its strides, of any rank. The usual ranks need no allocation.
class Dims {
 public:
  Dims() = default;
  explicit Dims(std::span<const std::int64_t> values);
  Dims(std::initializer_list<std::int64_t> values) : Dims(std::span(values.begin(), values.size())) {}

  [[nodiscard]] std::size_t size() const { return spilled_.empty() ? inline_size_ : spilled_.size(); }
  [[nodiscard]] std::int64_t* data() { return spilled_.empty() ? inline_.data() : spilled_.data(); }
  [[nodiscard]] const std::int64_t* data() const {
    return spilled_.empty() ? inline_.data() : spilled_.data();
  }
  [[nodiscard]] const std::int64_t* begin() const { return data(); }
  [[nodiscard]] const std::int64_t* end() const { return data() + size(); }
  std::int64_t& operator[](std::size_t axis) { return data()[axis]; }
  std::int64_t operator[](std::size_t axis) const { return data()[axis]; }
  friend bool operator==(const Dims& a, const Dims& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }

 private:
  std::array<std::int64_t, 6> inline_{};
  std::size_t inline_size_ = 0;
  std::vector<std::int64_t> spilled_;
};

/// "[2, 3, 5]".
std::string to_string(const Dims& dims);

/// The strides of a dense row-major array of this shape.
Dims row_major_strides(const Dims& shape);

/// An array that somebody else owns. Strides count elements.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::f32;
  Device device{};
  Dims shape{};
  Dims strides{};

  static TensorView row_major(void* data, DType dtype, Device device, const Dims& shape);

  [[nodiscard]] std::size_t rank() const { return shape.size(); }
  [[nodiscard]] std::int64_t elements() const;

  /// Whether the array is dense and row-major. The stride of an axis of extent 1 does not matter.
  [[nodiscard]] bool is_row_major() const;

  /// The same memory with axis `order[i]` as axis `i`.
  [[nodiscard]] TensorView permuted(const Dims& order) const;
};

}  // namespace nearlight
