// A checked call, as the back ends see it: plain data that a kernel can take by value.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "core/host_device.hpp"
#include "nearlight/convnext.hpp"

namespace nearlight::convnext {

// The standard filter.
inline constexpr int kFilterSize = 7;
inline constexpr int kFilterReach = kFilterSize / 2;
inline constexpr int kFilterTaps = kFilterSize * kFilterSize;

inline constexpr int kLongestFilter = 9;

/// Along one axis, tap j of output i reads input i − padding + j·dilation.
struct FilterAxis {
  int taps = kFilterSize;
  int dilation = 1;
  int padding = kFilterReach;

  [[nodiscard]] NEARLIGHT_HOST_DEVICE int span() const { return (taps - 1) * dilation; }
  [[nodiscard]] NEARLIGHT_HOST_DEVICE bool is_standard() const {
    return taps == kFilterSize && dilation == 1 && padding == kFilterReach;
  }
  /// With the taps in reverse, it takes du to dx.
  [[nodiscard]] NEARLIGHT_HOST_DEVICE FilterAxis flipped() const {
    return {taps, dilation, span() - padding};
  }
};

/// The pictures that a masked block's tokens were packed from.
struct PixelTokens {
  int height = 0;  // 0 without a mask
  int width = 0;
  const std::int32_t* values = nullptr;  // [B, height, width]

  [[nodiscard]] NEARLIGHT_HOST_DEVICE bool given() const { return height != 0; }
};

struct Filter {
  FilterAxis rows{};
  FilterAxis columns{};
  PixelTokens mask{};

  [[nodiscard]] NEARLIGHT_HOST_DEVICE int taps() const { return rows.taps * columns.taps; }
  [[nodiscard]] NEARLIGHT_HOST_DEVICE Filter flipped() const {
    return {rows.flipped(), columns.flipped(), mask};
  }
};

/// B·H·W fits an int; products with C or K need 64 bits.
struct Shape {
  int batch = 0;
  int height = 0;
  int width = 0;
  int channels = 0;
  int hidden = 0;
  Filter filter{};

  /// 7×7, with dilation 1, padding 3 and no mask.
  [[nodiscard]] NEARLIGHT_HOST_DEVICE bool has_standard_filter() const {
    return filter.rows.is_standard() && filter.columns.is_standard() && !filter.mask.given();
  }

  /// The size of the pictures that the filter runs over.
  [[nodiscard]] NEARLIGHT_HOST_DEVICE int pixel_rows() const {
    return filter.mask.given() ? filter.mask.height : height;
  }
  [[nodiscard]] NEARLIGHT_HOST_DEVICE int pixel_columns() const {
    return filter.mask.given() ? filter.mask.width : width;
  }

  /// A pixel's token within its sample, or −1 for a hidden one. A mask cannot lead outside the images.
  [[nodiscard]] NEARLIGHT_HOST_DEVICE int token_at(int sample, int h, int w) const {
    if (!filter.mask.given()) return h * width + w;
    const int token = filter.mask.values[(sample * filter.mask.height + h) * filter.mask.width + w];
    return token >= 0 && token < sample_tokens() ? token : -1;
  }

  [[nodiscard]] NEARLIGHT_HOST_DEVICE int sample_tokens() const { return height * width; }
  [[nodiscard]] NEARLIGHT_HOST_DEVICE int tokens() const { return batch * sample_tokens(); }
};

enum class Layout : std::uint8_t { nchw, nhwc };

/// A dense [B, C, H, W] tensor.
struct Image {
  void* data = nullptr;
  DType dtype = DType::f32;
  Layout layout = Layout::nhwc;
};

/// The parameters or their gradients, as in `Parameters`. An absent one is null.
template <class Float>
struct ParameterPointers {
  Float* dwconv_weight = nullptr;
  Float* dwconv_bias = nullptr;
  Float* norm_weight = nullptr;
  Float* norm_bias = nullptr;
  Float* expand_weight = nullptr;
  Float* expand_bias = nullptr;
  Float* grn_weight = nullptr;
  Float* grn_bias = nullptr;
  Float* project_weight = nullptr;
  Float* project_bias = nullptr;
  Float* layer_scale = nullptr;

  [[nodiscard]] NEARLIGHT_HOST_DEVICE bool has_grn() const { return grn_weight != nullptr; }
};

/// Drop path's factor on a sample's branch.
struct SampleScale {
  bool given = false;
  const float* values = nullptr;
  float factor = 1;

  NEARLIGHT_HOST_DEVICE float operator()(int sample) const { return given ? values[sample] * factor : 1.0F; }
};

struct ForwardProblem {
  Shape shape{};
  DType dtype = DType::f32;  // the branch's
  Gelu gelu = Gelu::erf;
  Precision precision = Precision::accurate;
  Norm norm = Norm::layer;
  float norm_eps = 0;
  float grn_eps = 0;

  Image x{};
  SampleScale sample_scale{};
  ParameterPointers<const float> parameters{};

  Image y{};
  bool saves = false;           // if not, the four below are null and a back end keeps them in its workspace
  bool lacks_expanded = false;  // it saves all but Z
  void* normalized = nullptr;   // [tokens, C]
  float* rstd = nullptr;
  void* expanded = nullptr;
  float* global_norm = nullptr;  // null without GRN
};

/// A token's r, from r itself or from the variance.
struct InverseDeviation {
  const float* values = nullptr;
  bool holds_variance = false;
  float eps = 0;

  NEARLIGHT_HOST_DEVICE float operator()(int token) const {
    return holds_variance ? 1.0F / sqrtf(values[token] + eps) : values[token];
  }
};

/// The benchmark passes no biases, so they are read off the first token of its activations.
struct FirstToken {
  const float* normalized = nullptr;
  std::int64_t normalized_stride = 0;
  const float* affine = nullptr;  // x̂·wl + bl
  std::int64_t affine_stride = 0;
  const float* activated = nullptr;  // A
  const float* scaled = nullptr;     // A·n
  const float* responded = nullptr;  // A + γ·A·n + β
};

/// How the gradient of g becomes q, the factor on A in the gradient of A.
enum class GrnGradient : std::uint8_t {
  exact,      // q = (γ s / m − mean_k t) / g, and 0 for a dead channel
  benchmark,  // q = (γ s / m − t / K) / (g + ε), as in SOL-ExecBench's reference
};

struct BackwardProblem {
  Shape shape{};
  DType dtype = DType::f32;  // the branch's
  Gelu gelu = Gelu::erf;
  Precision precision = Precision::accurate;
  Norm norm = Norm::layer;
  GrnGradient grn_gradient = GrnGradient::exact;
  float grn_eps = 0;

  Image grad_y{};
  Image x{};
  Image normalized{};
  InverseDeviation rstd{};
  const void* expanded = nullptr;
  bool lacks_expanded = false;
  const float* global_norm = nullptr;
  SampleScale sample_scale{};
  ParameterPointers<const float> parameters{};  // read the biases through the functions below
  FirstToken first_token{};

  Image grad_x{};
  ParameterPointers<float> grad{};
  Gradients wanted = Gradients::all;  // the others' pointers are null
  bool skips_filter = false;          // among the parameters

  [[nodiscard]] NEARLIGHT_HOST_DEVICE bool wants_input() const { return wanted != Gradients::parameters; }
  [[nodiscard]] NEARLIGHT_HOST_DEVICE bool wants_parameters() const { return wanted != Gradients::input; }
  [[nodiscard]] NEARLIGHT_HOST_DEVICE bool wants_filter() const {
    return wants_parameters() && !skips_filter;
  }
  [[nodiscard]] NEARLIGHT_HOST_DEVICE bool wants_all() const { return wants_input() && wants_filter(); }

  [[nodiscard]] NEARLIGHT_HOST_DEVICE float norm_bias(int c) const {
    if (parameters.norm_bias != nullptr) return parameters.norm_bias[c];
    return first_token.affine[c * first_token.affine_stride] -
           first_token.normalized[c * first_token.normalized_stride] * parameters.norm_weight[c];
  }

  [[nodiscard]] NEARLIGHT_HOST_DEVICE float grn_bias(int k) const {
    if (!parameters.has_grn()) return 0;
    if (parameters.grn_bias != nullptr) return parameters.grn_bias[k];
    return first_token.responded[k] -
           (parameters.grn_weight[k] * first_token.scaled[k] + first_token.activated[k]);
  }

  /// q for one sample and hidden channel, where t = γ s g / m² and `mean_t` is its mean over k.
  [[nodiscard]] NEARLIGHT_HOST_DEVICE float activation_factor(float gamma_s, float g, float m,
                                                              float mean_t) const {
    const float per_mean = quick_quotient(gamma_s, m);
    if (grn_gradient == GrnGradient::benchmark) {
      const float share = quick_quotient(g, m * static_cast<float>(shape.hidden));
      return quick_quotient(per_mean - per_mean * share, g + grn_eps);
    }
    // A channel counts as dead only where float32 cannot hold q.
    constexpr float kLargestFactor = 1e38F;
    const float grad_norm = per_mean - mean_t;
    return g < FLT_MIN || fabsf(grad_norm) > g * kLargestFactor ? 0.0F : quick_quotient(grad_norm, g);
  }
};

}  // namespace nearlight::convnext
