// SOL-ExecBench L2/036, `convnextv2_layer_with_nhwc_persistence_backward`, as an adapter over the block's
// backward pass. It follows that problem's reference, whose GRN step is not the true gradient: train with
// `convnext::backward`.
#pragma once

#include <cstddef>
#include <string>

#include "nearlight/convnext.hpp"

namespace nearlight::sol {

/// The problem's 23 arguments in its order. Tensors are float32. Those of shape [B, C, H, W] or
/// [B, H, W, C] are dense in NCHW or NHWC order; all others are row-major.
struct ConvNextV2Inputs {
  TensorView grad_output{};       ///< [B, C, H, W]
  TensorView residual{};          ///< [B, C, H, W]
  TensorView x_dwconv{};          ///< [B, C, H, W]; not read
  TensorView x_nhwc{};            ///< [B, H, W, C]; not read
  TensorView mean{};              ///< [B, H, W, 1]; not read
  TensorView var{};               ///< [B, H, W, 1]
  TensorView x_normalized{};      ///< [B, H, W, C]
  TensorView x_ln{};              ///< [B, H, W, C]; its first token gives the LayerNorm bias
  TensorView x_expanded{};        ///< [B, H, W, K]
  TensorView x_gelu{};            ///< [B, H, W, K]; its first token gives the GRN bias
  TensorView global_features{};   ///< [B, 1, 1, K]
  TensorView gf_mean{};           ///< [B, 1, 1, 1]; not read
  TensorView norm_features{};     ///< [B, 1, 1, K]; not read
  TensorView x_grn_scaled{};      ///< [B, H, W, K]; its first token gives the GRN bias
  TensorView x_grn{};             ///< [B, H, W, K]; its first token gives the GRN bias
  TensorView dwconv_weight{};     ///< [C, 1, 7, 7]
  TensorView layernorm_weight{};  ///< [C]
  TensorView pwconv1_weight{};    ///< [K, C]
  TensorView grn_weight{};        ///< [1, 1, 1, K]
  TensorView pwconv2_weight{};    ///< [C, K]
  TensorView drop_mask{};         ///< [B, 1, 1, 1]; not read where drop_path_prob is 0
  double drop_path_prob = 0;
  double eps = 1e-6;
};

/// The problem's 11 results in its order, float32.
struct ConvNextV2Gradients {
  TensorView grad_x{};                 ///< [B, C, H, W]
  TensorView grad_dwconv_weight{};     ///< [C, 1, 7, 7]
  TensorView grad_dwconv_bias{};       ///< [C]
  TensorView grad_layernorm_weight{};  ///< [C]
  TensorView grad_layernorm_bias{};    ///< [C]
  TensorView grad_pwconv1_weight{};    ///< [K, C]
  TensorView grad_pwconv1_bias{};      ///< [K]
  TensorView grad_grn_weight{};        ///< [1, 1, 1, K]
  TensorView grad_grn_bias{};          ///< [1, 1, 1, K]
  TensorView grad_pwconv2_weight{};    ///< [C, K]
  TensorView grad_pwconv2_bias{};      ///< [C]
};

struct Options {
  convnext::Precision precision = convnext::Precision::accurate;
  std::string variant{};  ///< one of `convnext::variants()`, or empty for the best
};

/// The workspace that `convnextv2_backward` needs. It checks the arguments but for their data pointers.
std::size_t convnextv2_backward_workspace_bytes(const ConvNextV2Inputs& inputs,
                                                const ConvNextV2Gradients& gradients,
                                                const Options& options = {});

void convnextv2_backward(const ConvNextV2Inputs& inputs, const ConvNextV2Gradients& gradients,
                         const Context& context, const Options& options = {});

}  // namespace nearlight::sol
