// Products for x86-64 that read the left operand where it lies, and copy only the right one, a panel at a
// time. OpenBLAS copies both in each call, which a tile of a few hundred rows and columns does not repay.
#pragma once

#include "ops/convnext/cpu/gemm.hpp"

namespace nearlight::convnext::cpu {

/// result = start + left·right. The result's columns are a multiple of 8.
struct PanelProduct {
  Matrix<const float> left;
  Matrix<const float> right;
  Matrix<float> result;
  bool transposes_left = false;
  bool transposes_right = false;  ///< the depth is then a multiple of 8 too
  Matrix<const float> start{};    ///< may be the result; a stride of 0 repeats a row, and no data means zeros
};

/// False, with nothing done, on a processor without AVX2 and FMA.
bool multiply_by_panels(const PanelProduct& product);

/// The same product on any processor.
void multiply_with_blas(const PanelProduct& product);

}  // namespace nearlight::convnext::cpu
