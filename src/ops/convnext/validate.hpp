#pragma once

#include <string_view>

#include "core/argument_checker.hpp"
#include "ops/convnext/problem.hpp"

namespace nearlight::convnext {

/// Kernels move images and Z in vectors of this many bytes.
inline constexpr std::size_t kActivationAlignment = 16;

/// The shape that an image [B, C, H, W] and the expansion's weight [K, C] give.
Shape check_shape(const ArgumentChecker& check, std::string_view image_name, const TensorView& image,
                  std::string_view weight_name, const TensorView& weight);

enum class AxisOrder : std::uint8_t { channels_first, channels_last };

/// An image of shape [B, C, H, W] or [B, H, W, C] that is dense in either layout.
Image check_image(const ArgumentChecker& check, std::string_view name, const TensorView& tensor, DType dtype,
                  const Shape& shape, AxisOrder order = AxisOrder::channels_first);

/// A row-major [B, H, W, K] tensor.
void* check_expanded(const ArgumentChecker& check, std::string_view name, const TensorView& tensor,
                     DType dtype, const Shape& shape);

float check_eps(const ArgumentChecker& check, std::string_view name, double eps);

ForwardProblem check_forward(const ArgumentChecker& check, const ForwardArguments& arguments,
                             const Options& options);

BackwardProblem check_backward(const ArgumentChecker& check, const BackwardArguments& arguments,
                               const Options& options);

}  // namespace nearlight::convnext
