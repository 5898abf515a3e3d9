#include "nearlight/dtype.hpp"

#include <fmt/format.h>

#include <array>

#include "nearlight/error.hpp"

namespace nearlight {
namespace {

struct DTypeFacts {
  DType dtype;
  std::size_t bytes;
  std::string_view name;
  std::array<std::string_view, 2> short_names;
};

// In the order of the enumeration.
constexpr std::array<DTypeFacts, 12> kFacts{{
    {DType::f16, 2, "float16", {"f16", "fp16"}},
    {DType::bf16, 2, "bfloat16", {"bf16", "bf16"}},
    {DType::f32, 4, "float32", {"f32", "fp32"}},
    {DType::f64, 8, "float64", {"f64", "fp64"}},
    {DType::c64, 8, "complex64", {"c64", "c64"}},
    {DType::c128, 16, "complex128", {"c128", "c128"}},
    {DType::i8, 1, "int8", {"i8", "i8"}},
    {DType::i16, 2, "int16", {"i16", "i16"}},
    {DType::i32, 4, "int32", {"i32", "i32"}},
    {DType::i64, 8, "int64", {"i64", "i64"}},
    {DType::u8, 1, "uint8", {"u8", "u8"}},
    {DType::boolean, 1, "bool", {"bool", "bool"}},
}};

}  // namespace

std::size_t size_of(DType dtype) { return kFacts.at(static_cast<std::size_t>(dtype)).bytes; }

std::string_view name_of(DType dtype) { return kFacts.at(static_cast<std::size_t>(dtype)).name; }

DType parse_dtype(std::string_view name) {
  std::string known;
  for (const DTypeFacts& facts : kFacts) {
    if (name == facts.name || name == facts.short_names[0] || name == facts.short_names[1])
      return facts.dtype;
    known += fmt::format("{}{}", known.empty() ? "" : ", ", facts.name);
  }
  throw InvalidArgument(fmt::format("unknown dtype '{}'; expected one of {}", name, known));
}

}  // namespace nearlight
