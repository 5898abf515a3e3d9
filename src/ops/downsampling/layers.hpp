// The stem and the downsampling layer, as LayerNorm and products over a matrix of patches. They serve the
// Python package.
//
//   Downsampling:  patches = x̂,  y = patches (W·γ)ᵀ + (b + W β).
//   Stem:          patches = x,  convolved = patches Wᵀ + b,  y = LayerNorm(convolved).
//
// Images are [B, C, H, W] and dense in NHWC order, but a stem's x and the weight have any strides. Each
// tensor is float32, bfloat16 or float16. The products have the dtype of `patches`, as has a downsampling
// layer's y.
#pragma once

#include <cstddef>
#include <optional>

#include "nearlight/tensor.hpp"

namespace nearlight::downsampling {

struct Parameters {
  TensorView conv_weight{};  ///< [K, C, p, p]
  std::optional<TensorView> conv_bias{};
  TensorView norm_weight{};
  std::optional<TensorView> norm_bias{};
};

/// As in channel_norm.hpp. A stem has the last two, and is known by them.
struct Saved {
  TensorView patches{};
  TensorView rstd{};
  std::optional<TensorView> convolved{};
  std::optional<TensorView> mean{};
};

struct ForwardArguments {
  TensorView x{};
  Parameters parameters{};
  float eps = 0;
  bool trains = true;  ///< if not, `saved` need not serve a backward pass

  TensorView y{};
  Saved saved{};
};

struct BackwardArguments {
  TensorView grad_y{};
  Parameters parameters{};
  Saved saved{};

  std::optional<TensorView> grad_x{};
  std::optional<TensorView> grad_conv_weight{};
  std::optional<TensorView> grad_conv_bias{};  ///< float32, like the next two; the weight's needs it
  TensorView grad_norm_weight{};
  TensorView grad_norm_bias{};
};

std::size_t workspace_bytes(const ForwardArguments& arguments);
void run(const ForwardArguments& arguments, const Context& context);

std::size_t workspace_bytes(const BackwardArguments& arguments);
void run(const BackwardArguments& arguments, const Context& context);

}  // namespace nearlight::downsampling
