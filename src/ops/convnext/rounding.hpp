// Where a float32 branch may multiply rounded operands.
#pragma once

#include "ops/convnext/problem.hpp"

namespace nearlight::convnext {

/// The error of a short gradient scatters. With 64 channels split operands would pass 1e-5 on about one input
/// in 400, and with 40 TF32 would pass 7e-4 on one in 25.
inline bool bears_rounding(const Shape& shape) { return shape.channels >= 96; }

inline bool allows_tf32(const Shape& shape, Precision precision) {
  return precision == Precision::fast && bears_rounding(shape);
}

}  // namespace nearlight::convnext
