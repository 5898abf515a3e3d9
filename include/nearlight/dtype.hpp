#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace nearlight {

enum class DType : std::uint8_t { f16, bf16, f32, f64, c64, c128, i8, i16, i32, i64, u8, boolean };

/// Bytes in one element.
std::size_t size_of(DType dtype);

/// The name that PyTorch and NumPy use, such as "float32".
std::string_view name_of(DType dtype);

/// Reads a full name ("bfloat16") or a short one ("bf16"). Throws InvalidArgument for any other.
DType parse_dtype(std::string_view name);

}  // namespace nearlight
