#pragma once

#include <fmt/format.h>

#include "core/argument_checker.hpp"

namespace nearlight::channel_norm {

inline DType check_float_dtype(const ArgumentChecker& check, std::string_view name,
                               const TensorView& tensor) {
  if (tensor.dtype != DType::f32 && tensor.dtype != DType::bf16 && tensor.dtype != DType::f16)
    check.fail(name, fmt::format("must be float32, bfloat16 or float16, but is {}", name_of(tensor.dtype)));
  return tensor.dtype;
}

}  // namespace nearlight::channel_norm
