#pragma once

#include <cstdint>

#include "nearlight/convnext.hpp"

namespace nearlight::convnext::cpu {

/// value = gelu(z). The two may be the same.
void gelu(Gelu form, const float* z, float* value, std::int64_t count);

/// value = gelu(z) and slope = gelu′(z).
void gelu_with_slope(Gelu form, const float* z, float* value, float* slope, std::int64_t count);

}  // namespace nearlight::convnext::cpu
