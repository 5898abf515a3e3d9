#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace nearlight::harness {

/// The products at whose rate a task's flops are charged.
enum class FlopsDtype : std::uint8_t { bfloat16, float8, int8, tf32, float32, float64 };

inline constexpr std::array<std::string_view, 6> kFlopsDtypeNames{"bfloat16", "float8",  "int8",
                                                                  "tf32",     "float32", "float64"};

inline std::string_view flops_dtype_name(FlopsDtype dtype) {
  return kFlopsDtypeNames.at(static_cast<std::size_t>(dtype));
}

}  // namespace nearlight::harness
