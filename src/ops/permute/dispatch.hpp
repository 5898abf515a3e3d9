#pragma once

#include <string_view>

#include "nearlight/permute.hpp"

namespace nearlight::permutation {

/// Checks a tensor that may have any shape, dtype and device.
void check_alone(std::string_view operation, std::string_view name, const TensorView& tensor);

/// Copies between checked tensors on one device.
void run_copy(const TensorView& to, const TensorView& from, StreamView stream);

}  // namespace nearlight::permutation
