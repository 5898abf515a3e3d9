#include "ops/block_reference.hpp"

#include <cmath>
#include <numbers>
#include <numeric>

namespace nearlight::test {
namespace {

using std::size_t;

double gelu(convnext::Gelu form, double z) {
  if (form == convnext::Gelu::erf) return z * std::erfc(-z / std::numbers::sqrt2) / 2;
  return z * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (z + 0.044715 * z * z * z))) / 2;
}

double gelu_slope(convnext::Gelu form, double z) {
  constexpr double kStep = 1e-5;
  return (gelu(form, z + kStep) - gelu(form, z - kStep)) / (2 * kStep);
}

// Calls visit(output index, input index, weight index) for every product of the depthwise convolution.
template <class Visitor>
void for_each_tap(const BlockInputs& in, const Visitor& visit) {
  const BlockShape& s = in.shape;
  const bool masked = !in.pixel_tokens.empty();
  const size_t width = masked ? in.mask_width : s.width;
  const size_t height = masked ? in.pixel_tokens.size() / s.batch / width : s.height;
  const auto is_hidden = [&](size_t pixel) { return masked && in.pixel_tokens[pixel] < 0; };
  const auto token_of = [&](size_t pixel) {
    return masked ? pixel / (height * width) * s.sample_tokens() + static_cast<size_t>(in.pixel_tokens[pixel])
                  : pixel;
  };
  for (size_t pixel = 0; pixel < s.batch * height * width; ++pixel) {
    for (size_t tap = 0; tap < s.taps(); ++tap) {
      // Unsigned, so a place before the edge wraps round to one far beyond it.
      const size_t h = pixel / width % height + tap / s.across.count * s.down.dilation - s.down.padding;
      const size_t w = pixel % width + tap % s.across.count * s.across.dilation - s.across.padding;
      const size_t source = (pixel / (height * width) * height + h) * width + w;
      if (h >= height || w >= width || is_hidden(pixel) || is_hidden(source)) continue;
      for (size_t c = 0; c < s.channels; ++c)
        visit(token_of(pixel) * s.channels + c, token_of(source) * s.channels + c, c * s.taps() + tap);
    }
  }
}

// input weightᵀ + bias
Values linear(const Values& input, const Values& weight, const Values& bias) {
  const size_t depth = weight.size() / bias.size();
  Values output(input.size() / depth * bias.size());
  for (size_t i = 0; i < output.size(); ++i) {
    const double* row = &input[i / bias.size() * depth];
    output[i] =
        std::transform_reduce(row, row + depth, &weight[i % bias.size() * depth], bias[i % bias.size()]);
  }
  return output;
}

void add_scaled(double* sums, double scale, const double* values, size_t count) {
  for (size_t i = 0; i < count; ++i) sums[i] += scale * values[i];
}

// Returns the input's gradient.
Values linear_backward(const Values& grad, const Values& input, const Values& weight, Values& grad_weight,
                       Values& grad_bias) {
  const size_t width = grad_bias.size();
  const size_t depth = weight.size() / width;
  Values grad_input(input.size());
  for (size_t i = 0; i < grad.size(); ++i) {
    const size_t row = i / width * depth;
    const size_t weight_row = i % width * depth;
    grad_bias[i % width] += grad[i];
    add_scaled(&grad_input[row], grad[i], &weight[weight_row], depth);
    add_scaled(&grad_weight[weight_row], grad[i], &input[row], depth);
  }
  return grad_input;
}

Values affine(const BlockInputs& in, Values values) {
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] =
        values[i] * in.parameters[kWl][i % in.shape.channels] + in.parameters[kBl][i % in.shape.channels];
  }
  return values;
}

Values activate(const BlockInputs& in, Values values) {
  for (double& value : values) value = gelu(in.gelu, value);
  return values;
}

// The index in [B, K] of an index in [tokens, K].
size_t feature_of(const BlockShape& s, size_t i) {
  return i / s.hidden / s.sample_tokens() * s.hidden + i % s.hidden;
}

Values mean_norms(const BlockInputs& in, const Values& g) {
  Values m(in.shape.batch, in.eps);
  for (size_t i = 0; i < g.size(); ++i) m[i / in.shape.hidden] += g[i] / static_cast<double>(in.shape.hidden);
  return m;
}

Values respond(const BlockInputs& in, Values a, const Values& g) {
  if (!in.has_grn()) return a;
  const Values m = mean_norms(in, g);
  for (size_t i = 0; i < a.size(); ++i) {
    const size_t feature = feature_of(in.shape, i);
    const size_t k = i % in.shape.hidden;
    a[i] +=
        in.parameters[kGamma][k] * a[i] * g[feature] / m[feature / in.shape.hidden] + in.parameters[kBeta][k];
  }
  return a;
}

// Returns A's gradient.
Values respond_backward(const BlockInputs& in, Values grad, const Values& a, const Values& g,
                        BlockGradients& out) {
  if (!in.has_grn()) return grad;
  const size_t hidden = in.shape.hidden;
  const Values m = mean_norms(in, g);
  Values grad_n(g.size());
  for (size_t i = 0; i < a.size(); ++i) {
    const size_t feature = feature_of(in.shape, i);
    const double n = g[feature] / m[feature / hidden];
    out.parameters[kBeta][i % hidden] += grad[i];
    out.parameters[kGamma][i % hidden] += grad[i] * a[i] * n;
    grad_n[feature] += grad[i] * a[i] * in.parameters[kGamma][i % hidden];
    grad[i] *= 1 + in.parameters[kGamma][i % hidden] * n;
  }
  Values grad_m(m.size());
  for (size_t i = 0; i < g.size(); ++i)
    grad_m[i / hidden] -= grad_n[i] * g[i] / (m[i / hidden] * m[i / hidden]);
  for (size_t i = 0; i < a.size(); ++i) {
    const size_t feature = feature_of(in.shape, i);
    const double grad_g =
        grad_n[feature] / m[feature / hidden] + grad_m[feature / hidden] / static_cast<double>(hidden);
    if (g[feature] != 0) grad[i] += grad_g * a[i] / g[feature];
  }
  return grad;
}

double mean_of(const double* row, size_t count) {
  return std::accumulate(row, row + count, 0.0) / static_cast<double>(count);
}

// Every norm is (u − shift) / √(Σ (u − centre)² / divisor + ε), where shift and centre are u's mean or 0.
double norm_divisor(const BlockInputs& in) {
  return static_cast<double>(in.shape.channels - (in.norm == convnext::Norm::simple ? 1 : 0));
}

// Returns u's gradient.
Values norm_backward(const BlockInputs& in, Values grad, const BlockForward& saved, BlockGradients& out) {
  const size_t channels = in.shape.channels;
  for (size_t token = 0; token < in.shape.tokens(); ++token) {
    double* row = &grad[token * channels];
    const double* normalized = &saved.normalized[token * channels];
    double mean = 0;
    double weighted_mean = 0;
    for (size_t c = 0; c < channels; ++c) {
      out.parameters[kBl][c] += row[c];
      out.parameters[kWl][c] += row[c] * normalized[c];
      row[c] *= in.parameters[kWl][c];
      mean += row[c] / static_cast<double>(channels);
      weighted_mean += row[c] * normalized[c] / norm_divisor(in);
    }
    const double shift = in.norm == convnext::Norm::layer ? mean : 0;
    const double centre = in.norm == convnext::Norm::simple ? mean_of(normalized, channels) : 0;
    for (size_t c = 0; c < channels; ++c)
      row[c] = saved.rstd[token] * (row[c] - shift - (normalized[c] - centre) * weighted_mean);
  }
  return grad;
}

}  // namespace

BlockForward reference_forward(const BlockInputs& in) {
  const BlockShape& s = in.shape;
  BlockForward out{};
  Values& u = out.normalized;
  u.resize(in.x.size());
  for (size_t i = 0; i < u.size(); ++i) u[i] = in.parameters[kBd][i % s.channels];
  for_each_tap(in,
               [&](size_t to, size_t from, size_t tap) { u[to] += in.x[from] * in.parameters[kWd][tap]; });
  for (size_t token = 0; token < s.tokens(); ++token) {
    double* row = &u[token * s.channels];
    const double mean = mean_of(row, s.channels);
    const double shift = in.norm == convnext::Norm::layer ? mean : 0;
    const double centre = in.norm == convnext::Norm::rms ? 0 : mean;
    double squares = 0;
    for (size_t c = 0; c < s.channels; ++c) squares += (row[c] - centre) * (row[c] - centre);
    out.rstd.push_back(1 / std::sqrt(squares / norm_divisor(in) + in.eps));
    for (size_t c = 0; c < s.channels; ++c) row[c] = (row[c] - shift) * out.rstd.back();
  }
  out.expanded = linear(affine(in, out.normalized), in.parameters[kW1], in.parameters[kB1]);
  const Values a = activate(in, out.expanded);
  out.global_norm.resize(s.batch * s.hidden);
  for (size_t i = 0; i < a.size(); ++i) out.global_norm[feature_of(s, i)] += a[i] * a[i];
  for (double& g : out.global_norm) g = std::sqrt(g);
  const Values branch = linear(respond(in, a, out.global_norm), in.parameters[kW2], in.parameters[kB2]);
  out.y = in.x;
  for (size_t i = 0; i < out.y.size(); ++i) {
    const double layer_scale = in.parameters[kLambda].empty() ? 1 : in.parameters[kLambda][i % s.channels];
    out.y[i] += in.sample_scale[i / s.channels / s.sample_tokens()] * layer_scale * branch[i];
  }
  return out;
}

BlockGradients reference_backward(const BlockInputs& in, const BlockForward& saved, const Values& grad_y) {
  const BlockShape& s = in.shape;
  BlockGradients out{.x = grad_y, .parameters = {}};
  for (size_t p = 0; p < kParameterCount; ++p) out.parameters.at(p).resize(in.parameters.at(p).size());

  Values grad = grad_y;
  for (size_t i = 0; i < grad.size(); ++i) grad[i] *= in.sample_scale[i / s.channels / s.sample_tokens()];
  const Values a = activate(in, saved.expanded);
  const Values responded = respond(in, a, saved.global_norm);
  if (!in.parameters[kLambda].empty()) {
    const Values branch = linear(responded, in.parameters[kW2], in.parameters[kB2]);
    for (size_t i = 0; i < grad.size(); ++i) {
      out.parameters[kLambda][i % s.channels] += grad[i] * branch[i];
      grad[i] *= in.parameters[kLambda][i % s.channels];
    }
  }
  grad = linear_backward(grad, responded, in.parameters[kW2], out.parameters[kW2], out.parameters[kB2]);
  grad = respond_backward(in, grad, a, saved.global_norm, out);
  for (size_t i = 0; i < grad.size(); ++i) grad[i] *= gelu_slope(in.gelu, saved.expanded[i]);
  grad = linear_backward(grad, affine(in, saved.normalized), in.parameters[kW1], out.parameters[kW1],
                         out.parameters[kB1]);
  grad = norm_backward(in, grad, saved, out);
  for (size_t i = 0; i < grad.size(); ++i) out.parameters[kBd][i % s.channels] += grad[i];
  for_each_tap(in, [&](size_t to, size_t from, size_t tap) {
    out.x[from] += grad[to] * in.parameters[kWd][tap];
    out.parameters[kWd][tap] += grad[to] * in.x[from];
  });
  return out;
}

}  // namespace nearlight::test
