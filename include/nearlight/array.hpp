// Arrays that own their memory, and moving values between the host and a GPU.
#pragma once

#include <cstddef>
#include <span>
#include <type_traits>

#include "nearlight/runtime.hpp"
#include "nearlight/tensor.hpp"

namespace nearlight {

/// A dense row-major array in a pooled Buffer, whose rules for streams it shares.
class Array {
 public:
  Array() = default;

  /// Uninitialised.
  Array(DType dtype, Device device, const Dims& shape, StreamView stream = {});

  static Array zeros(DType dtype, Device device, const Dims& shape, StreamView stream = {});

  /// Its memory lasts as long as the array, or the one that it is moved to.
  [[nodiscard]] const TensorView& view() const { return view_; }

 private:
  TensorView view_{.shape = {0}, .strides = {1}};
  Buffer buffer_;
};

/// to[i] = from[i], in stream order. Both have one shape and dtype and any strides, and are on the CPU, on
/// one GPU, or one on each. A download has arrived when this returns. The source of an upload may change by
/// then, unless it is pinned or the stream is being captured.
void transfer(const TensorView& to, const TensorView& from, StreamView stream = {});

/// The same, into a new array on `device` or on the CPU.
Array upload(const TensorView& from, Device device, StreamView stream = {});
Array download(const TensorView& from, StreamView stream = {});

/// Sets every element to the one with these bytes, in stream order. The strides may be any that do not
/// overlap.
void fill(const TensorView& to, std::span<const std::byte> element, StreamView stream = {});

/// The same for a value that is stored as the tensor's dtype is: it is not converted.
template <class Element>
  requires(std::is_trivially_copyable_v<Element> &&
           !std::is_convertible_v<Element, std::span<const std::byte>>)
void fill(const TensorView& to, const Element& value, StreamView stream = {}) {
  fill(to, std::span<const std::byte>(std::as_bytes(std::span(&value, 1))), stream);
}

}  // namespace nearlight
