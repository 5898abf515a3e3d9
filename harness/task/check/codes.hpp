// Quantized results, which are compared code by code.
#pragma once

#include "task/check/gate.hpp"

namespace nearlight::harness {

/// `Checker::check` for int8, uint8 or a narrow float, under a gate that is `codes` or `exact`.
ResultCheck check_codes(const std::string& name, const TensorView& result, const TensorView& reference,
                        const Gate& gate, const void* before, StreamView stream);

}  // namespace nearlight::harness
