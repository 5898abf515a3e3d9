// The ConvNeXt V2 block. B samples of H×W tokens, C channels, K hidden channels:
//
//   u = depthwise(x) + dwconv_bias             x̂ = (u − mean_c u)·r,  r = 1/√(var_c u + ε)
//   Z = (x̂·norm_weight + norm_bias) expand_weightᵀ + expand_bias          A = gelu(Z)
//   g = ‖A‖₂ over a sample's tokens            κ = 1 + grn_weight · g / (mean_k g + ε)
//   y = x + sample_scale · layer_scale · ((A·κ + grn_bias) project_weightᵀ + project_bias)
//
// ConvNeXt V1 has layer_scale and no GRN (κ = 1); V2 has GRN and no layer_scale; a block may have both or
// neither. The depthwise filter is 7×7 in both, but may have 1 to 9 taps each way; u always has the size of
// x. A sequence is an image with H = 1.
//
// A masked block gets only its visible tokens, packed into images of any H×W, such as 1×N. `pixel_tokens`
// then says where they lie for the filter: for each pixel of the whole picture, the token's number h·W + w
// within its sample, or −1 for a hidden pixel, which reads as zero. It names each token exactly once.
//
// An image has the shape [B, C, H, W] and is dense in NCHW or in NHWC order, each on its own. All other
// tensors are row-major. C and K are multiples of 8. Results overlap neither each other nor an input.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "nearlight/device.hpp"
#include "nearlight/tensor.hpp"

namespace nearlight::convnext {

enum class Gelu : std::uint8_t { erf, tanh };

/// How a float32 branch is multiplied. `accurate` keeps 17 bits of each operand, and `fast` may round to 11
/// where that saves time. docs/api.md has their error limits: 1e-5 and 7e-4 for a well-conditioned block.
enum class Precision : std::uint8_t { accurate, fast };

enum class Norm : std::uint8_t {
  layer,   ///< as above
  rms,     ///< x̂ = u·r,  r = 1/√(mean_c u² + ε)
  simple,  ///< x̂ = u·r,  r = 1/√(var_c u · C / (C − 1) + ε), as timm's SimpleNorm
};

/// How the filter lies along one axis: tap j of output i reads input i − padding + j·dilation.
struct FilterPlacement {
  int dilation = 1;  ///< from 1 to 4096
  /// The zeros before the first pixel, at most (taps − 1)·dilation, which is causal. The default is half of
  /// that, rounded down.
  std::optional<int> padding{};
};

struct Options {
  Gelu gelu = Gelu::erf;
  float grn_eps = 1e-6F;
  Precision precision = Precision::accurate;
  std::string variant{};  ///< one of `variants()`, or empty for the best
  float norm_eps = 1e-6F;
  Norm norm = Norm::layer;
  FilterPlacement vertical{};
  FilterPlacement horizontal{};
};

/// The block's parameters, or their gradients. All are float32. A gradient is present where its parameter is.
struct Parameters {
  TensorView dwconv_weight{};               ///< [C, 1, rows, columns]
  TensorView dwconv_bias{};                 ///< [C]
  TensorView norm_weight{};                 ///< [C]
  TensorView norm_bias{};                   ///< [C]
  TensorView expand_weight{};               ///< [K, C]
  TensorView expand_bias{};                 ///< [K]
  std::optional<TensorView> grn_weight{};   ///< [K]
  std::optional<TensorView> grn_bias{};     ///< [K], present with grn_weight
  TensorView project_weight{};              ///< [C, K]
  TensorView project_bias{};                ///< [C]
  std::optional<TensorView> layer_scale{};  ///< [C]
};

/// What the backward pass needs of the forward pass, besides x.
struct Saved {
  TensorView normalized{};  ///< x̂, an image of the branch's dtype
  TensorView rstd{};        ///< r, float32 [B, H, W]
  TensorView expanded{};    ///< Z, [B, H, W, K] of that dtype too; leave it empty unless `needs_expanded`
  std::optional<TensorView> global_norm{};  ///< g, float32 [B, K]; present with grn_weight
};

struct ForwardArguments {
  TensorView x{};  ///< an image, float32 or of the branch's dtype
  Parameters parameters{};
  std::optional<TensorView> sample_scale{};  ///< drop path: mask / (1 − p), float32 [B]
  DType branch_dtype = DType::f32;           ///< float32; on a GPU also bfloat16 or float16

  TensorView y{};                ///< result: an image of x's dtype
  std::optional<Saved> saved{};  ///< results for training, with x̂ in NHWC order; leave it out for inference

  std::optional<TensorView> pixel_tokens{};  ///< for a masked block: int32 [B, rows, columns]
};

/// Which gradients to compute. The results for the others are ignored, and may be left empty.
enum class Gradients : std::uint8_t {
  all,
  input,       ///< only grad_x; then x is not read, and grad_y may stand in for it
  parameters,  ///< only grad_parameters
};

struct BackwardArguments {
  TensorView grad_y{};  ///< an image of x's dtype
  TensorView x{};       ///< an image, float32 or of the branch's dtype
  Parameters parameters{};
  Saved saved{};
  std::optional<TensorView> sample_scale{};  ///< drop path: mask / (1 − p), float32 [B]

  TensorView grad_x{};           ///< result: an image of x's dtype
  Parameters grad_parameters{};  ///< results, overwritten; with both dwconv ones empty, x is not read
  Gradients wanted = Gradients::all;

  std::optional<TensorView> pixel_tokens{};  ///< for a masked block: int32 [B, rows, columns]
};

/// The workspace that `forward` needs. It checks the arguments but for their data pointers.
std::size_t forward_workspace_bytes(const ForwardArguments& arguments, const Options& options = {});

/// The block's output. It runs on the context's stream, neither allocates nor waits, and gives the same bits
/// for the same arguments on the same device.
void forward(const ForwardArguments& arguments, const Context& context, const Options& options = {});

/// The workspace that `backward` needs. It checks the arguments but for their data pointers.
std::size_t backward_workspace_bytes(const BackwardArguments& arguments, const Options& options = {});

/// The block's true gradient. It runs on the context's stream, neither allocates nor waits, and gives the
/// same bits for the same arguments on the same device.
void backward(const BackwardArguments& arguments, const Context& context, const Options& options = {});

/// Whether training must save Z. If not, the kernels are faster without it, and compute it again from x̂.
bool needs_expanded(Device device, DType branch_dtype, int channels, int hidden, const Options& options = {});

/// The names of the variants that compute a branch of this dtype on `device`, for `Options::variant`.
std::vector<std::string> variants(Device device, DType branch_dtype = DType::f32);

}  // namespace nearlight::convnext
