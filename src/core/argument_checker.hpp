#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "nearlight/tensor.hpp"

namespace nearlight {

/// Whether a call is about to run, or only asks for a workspace size and may come without memory.
enum class Pointers : std::uint8_t { required, ignored };

/// Checks an operation's arguments. Every failure is an InvalidArgument that names the operation, the
/// argument, what was expected and what came.
class ArgumentChecker {
 public:
  /// Every tensor must be on the device of `leader`, the argument called `leader_name`.
  ArgumentChecker(std::string_view operation, std::string_view leader_name, const TensorView& leader,
                  Pointers pointers)
      : operation_(operation), leader_name_(leader_name), device_(leader.device), pointers_(pointers) {}

  [[nodiscard]] std::string_view operation() const { return operation_; }
  [[nodiscard]] Device device() const { return device_; }

  [[noreturn]] void fail(std::string_view name, std::string_view complaint) const;

  /// The tensor has `rank` axes, written `axes` in the message, and no negative extent.
  void rank(std::string_view name, const TensorView& tensor, std::size_t rank, std::string_view axes) const;

  /// The tensor has this dtype and shape and is on the device. Its strides may be anything.
  void strided(std::string_view name, const TensorView& tensor, DType dtype, const Dims& shape) const;

  /// The same, for a tensor whose shape nothing has bounded yet: it must be one that memory can hold.
  void addressable(std::string_view name, const TensorView& tensor, DType dtype, const Dims& shape) const;

  /// As `strided`, and row-major. Returns its memory.
  void* row_major(std::string_view name, const TensorView& tensor, DType dtype, const Dims& shape) const;
  float* floats(std::string_view name, const TensorView& tensor, const Dims& shape) const {
    return static_cast<float*>(row_major(name, tensor, DType::f32, shape));
  }

  /// On a GPU, the tensor starts at a multiple of `bytes`.
  void aligned_on_gpu(std::string_view name, const TensorView& tensor, std::size_t bytes) const;

  /// No two elements of a result share memory. Call this and the next once the tensors have passed `strided`.
  void distinct_elements(std::string_view name, const TensorView& tensor) const;

  /// A result shares no memory with another argument. Interleaved views, such as a matrix's tiles, pass.
  void apart(std::string_view name, const TensorView& tensor, std::string_view other_name,
             const TensorView& other) const;

  void workspace(const Context& context, std::size_t needed_bytes) const;

 private:
  std::string_view operation_;
  std::string_view leader_name_;
  Device device_;
  Pointers pointers_;
};

}  // namespace nearlight
