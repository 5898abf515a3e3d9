// The backward pass of each layer. A step takes the gradient of its layer's output, writes those of the
// layer's parameters, and returns that of its input. Activations and their gradients are stored as `T`.
// `In` holds what the forward pass was given and what it left, and names the layout and the form of GELU.
#pragma once

#include "convnext/block.hpp"

namespace nearlight::tasks::convnext {

template <typename T>
struct Gradients {
  Image<T> x;
  Matrix<RealOf<T>> dwconv_weight, dwconv_bias, layernorm_weight, layernorm_bias, pwconv1_weight,
      pwconv1_bias;
  Matrix<RealOf<T>> grn_weight, grn_bias, pwconv2_weight, pwconv2_bias;
};

template <typename T>
Gradients<T> read_gradients(kit::TensorList list, const Shape& shape) {
  const Index c = shape.channels;
  const Index k = shape.hidden;
  const auto matrix = [&](Index rows, Index columns) {
    return as_matrix<RealOf<T>>(list.next(), rows, columns);
  };
  return {.x = image_of_bchw<T>(list.next(), shape),
          .dwconv_weight = matrix(c, kTaps),
          .dwconv_bias = matrix(1, c),
          .layernorm_weight = matrix(1, c),
          .layernorm_bias = matrix(1, c),
          .pwconv1_weight = matrix(k, c),
          .pwconv1_bias = matrix(1, k),
          .grn_weight = matrix(1, k),
          .grn_bias = matrix(1, k),
          .pwconv2_weight = matrix(c, k),
          .pwconv2_bias = matrix(1, c)};
}

/// For output = input·weightᵀ + bias.
template <typename T>
Matrix<T> linear_backward(Executor& run, Matrix<T> d_output, Matrix<T> input, Matrix<float> weight,
                          Matrix<RealOf<T>> d_weight, Matrix<RealOf<T>> d_bias) {
  const Matrix<T> d_input = run.matrix<T>(input.rows, input.columns);
  run.multiply(d_input, d_output, factor<T>(run, weight));
  run.multiply(d_weight, d_output, input, Transpose::left);
  sum_columns(run, d_bias.data, d_output);
  return d_input;
}

/// For R = A + γ·A·n + β, where A = gelu(Z), g = ‖A‖ over a sample, m = mean_k g + ε and n = g/m.
/// `d` comes as the gradient of R and leaves as that of Z.
template <typename T, typename In>
void grn_and_gelu_backward(Executor& run, const In& in, const Gradients<T>& grad, Matrix<T> d) {
  using Real = RealOf<T>;
  using Activation = typename In::template Activation<Real>;
  const Index batch = in.shape.batch;
  const Index tokens = in.shape.tokens();
  const Index hidden = in.shape.hidden;
  const auto eps = static_cast<Real>(in.eps);
  sum_columns(run, grad.grn_bias.data, d);

  const Matrix<Real> s = run.matrix<Real>(batch, hidden);
  run.sum(
      s.data, {batch, tokens, hidden}, NEARLIGHT_LAMBDA(Index b, Index t, Index k) {
        return d((b * tokens) + t, k) * in.x_gelu((b * tokens) + t, k);
      });
  run.sum(
      grad.grn_weight.data, {1, batch, hidden},
      NEARLIGHT_LAMBDA(Index, Index b, Index k) { return s(b, k) * in.norm_features(b, k); });

  // Every channel shares m, so its true gradient is a sum over k. SOL-ExecBench keeps only each channel's
  // term.
  const Matrix<Real> shared = run.matrix<Real>(In::kTrueGradient ? batch : 0, 1);
  if (In::kTrueGradient) {
    run.sum(
        shared.data, {batch, hidden, 1}, NEARLIGHT_LAMBDA(Index b, Index k, Index) {
          return in.grn_weight(0, k) * s(b, k) * in.global_features(b, k);
        });
  }
  const Matrix<Real> q = run.matrix<Real>(batch, hidden);
  run.for_each(
      {1, batch, hidden}, NEARLIGHT_LAMBDA(Index, Index b, Index k) {
        const Real g = in.global_features(b, k);
        const Real m = in.gf_mean(b, 0) + eps;
        const Real d_n = in.grn_weight(0, k) * s(b, k);
        const Real d_m = -(In::kTrueGradient ? shared(b, 0) : d_n * g) / (m * m);
        const Real divisor = In::kTrueGradient ? g : g + eps;
        q(b, k) = divisor == 0 ? 0 : ((d_n / m) + (d_m / static_cast<Real>(hidden))) / divisor;
      });
  run.for_each(
      {batch, tokens, hidden}, NEARLIGHT_LAMBDA(Index b, Index t, Index k) {
        const Index row = (b * tokens) + t;
        const Real gain = 1 + (static_cast<Real>(in.grn_weight(0, k)) * in.norm_features(b, k));
        const Real d_a = (d(row, k) * gain) + (in.x_gelu(row, k) * q(b, k));
        d(row, k) = d_a * Activation::derivative(in.x_expanded(row, k));
      });
}

/// For x̂·weight + bias, where x̂ = (u − mean_c u)/√(var_c u + ε).
template <typename T, typename In>
Image<T> layer_norm_backward(Executor& run, const In& in, const Gradients<T>& grad, Matrix<T> d) {
  using Real = RealOf<T>;
  using Images = typename In::Images;
  const Index tokens = in.shape.tokens();
  const Index channels = in.shape.channels;
  const auto eps = static_cast<Real>(in.eps);
  const Matrix<T> normalized = token_rows<T>(run, in.shape, in.x_normalized);
  sum_columns(run, grad.layernorm_bias.data, d);
  run.sum(
      grad.layernorm_weight.data, {1, d.rows, channels},
      NEARLIGHT_LAMBDA(Index, Index row, Index c) { return d(row, c) * normalized(row, c); });

  // With e the gradient of x̂: Σ_c e and Σ_c e·x̂, for each token.
  const Matrix<Real> sums = run.matrix<Real>(d.rows, 2);
  run.sum_several<2>(
      sums.data, {d.rows, channels, 1}, NEARLIGHT_LAMBDA(Index row, Index c, Index, Real * totals) {
        const Real e = d(row, c) * in.layernorm_weight(0, c);
        totals[0] += e;
        totals[1] += e * normalized(row, c);
      });
  const Image<T> d_u = Images::image(run.matrix<T>(d.rows, channels).data, in.shape);
  run.for_each(
      Images::each_element(in.shape), NEARLIGHT_LAMBDA(Index b, Index j, Index k) {
        const Index t = Images::token(j, k);
        const Index c = Images::channel(j, k);
        const Index row = (b * tokens) + t;
        const Real e = d(row, c) * in.layernorm_weight(0, c);
        const Real shared =
            (sums(row, 0) + (in.x_normalized(b, t, c) * sums(row, 1))) / static_cast<Real>(channels);
        d_u(b, t, c) = (e - shared) / std::sqrt(in.var(b, t) + eps);
      });
  return d_u;
}

/// For u = depthwise7x7(x) + bias. The gradient of x also gets the residual connection's.
template <typename T, typename In>
void depthwise_backward(Executor& run, const In& in, const Gradients<T>& grad, Image<T> d_u) {
  using Real = RealOf<T>;
  using Images = typename In::Images;
  const Shape shape = in.shape;
  const Index tokens = shape.tokens();
  const kit::Extent per_channel = Images::per_channel(shape);
  run.sum(
      grad.dwconv_bias.data, per_channel,
      NEARLIGHT_LAMBDA(Index i, Index row, Index k) { return d_u(row / tokens, row % tokens, i + k); });
  run.sum_several<kTaps>(
      grad.dwconv_weight.data, per_channel, NEARLIGHT_LAMBDA(Index i, Index row, Index k, Real * totals) {
        const Index c = i + k;
        const Index b = row / tokens;
        const Index t = row % tokens;
        const Real d = d_u(b, t, c);
        for_each_tap(shape, t, [&](int tap, Index near) { totals[tap] += d * in.residual(b, near, c); });
      });
  run.for_each(
      Images::each_element(shape), NEARLIGHT_LAMBDA(Index b, Index j, Index k) {
        const Index t = Images::token(j, k);
        const Index c = Images::channel(j, k);
        Real d_x = 0;
        for_each_tap(shape, t, [&](int tap, Index near) {
          d_x += d_u(b, near, c) * in.dwconv_weight(c, kTaps - 1 - tap);
        });
        grad.x(b, t, c) = in.grad_output(b, t, c) + d_x;
      });
}

}  // namespace nearlight::tasks::convnext
