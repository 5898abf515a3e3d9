// LayerNorm over the channels of an NHWC image. Its result is the matrix of the image's p×p patches, so that
// a convolution of size and stride p is one matrix product.
//
// With P = B · (H / p) · (W / p), such a matrix is [P, p · p · C], and a row runs over a patch's rows, its
// columns and then the channels. Pixels outside every whole patch are left out. Statistics are [P · p · p],
// in the same order.
//
// All tensors are contiguous and on one device. Images, matrices, `weight` and `bias` are float32,
// bfloat16 or float16, each as it likes; on a GPU the first two start at a multiple of 16 bytes. Everything
// else, and all arithmetic, is float32.
// C is a multiple of 8. Both passes run on the stream, do not wait, and repeat bit for bit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "nearlight/tensor.hpp"

namespace nearlight::channel_norm {

/// y = x̂ · weight + bias, where x̂ = (x − mean) · rstd.
struct ForwardArguments {
  TensorView x{};                      ///< [B, H, W, C]
  std::optional<TensorView> weight{};  ///< [C]; ones if missing
  std::optional<TensorView> bias{};    ///< [C]; zeros if missing
  std::int64_t patch = 1;
  float eps = 1e-6F;
  TensorView y{};  ///< a matrix of patches
  std::optional<TensorView> mean{};
  TensorView rstd{};
};

struct BackwardArguments {
  TensorView grad_y{};
  TensorView saved{};  ///< a matrix of patches: of x̂ or, with `mean`, of x
  std::optional<TensorView> mean{};
  TensorView rstd{};
  TensorView weight{};
  std::int64_t patch = 1;
  TensorView grad_x{};  ///< [B, H, W, C]; zero outside the patches
  TensorView grad_weight{};
  TensorView grad_bias{};
  std::optional<TensorView> grad_shift{};  ///< [C]: of a bias that was added to x
};

void forward(const ForwardArguments& arguments, StreamView stream = {});

/// It reads no tensor's memory.
std::size_t backward_workspace_bytes(const BackwardArguments& arguments);
void backward(const BackwardArguments& arguments, const Context& context);

}  // namespace nearlight::channel_norm
