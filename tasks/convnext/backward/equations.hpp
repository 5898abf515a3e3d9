// The benchmark's backward pass, layer by layer, from the last to the first. In float64 it is the reference
// and in float32 the baseline. Each step takes the gradient of its layer's output, writes those of the
// layer's parameters, and returns that of its input.
#pragma once

#include "convnext/backward/arguments.hpp"

namespace nearlight::tasks::convnext {

template <typename Real>
Matrix<Real> drop_path_backward(Executor& run, const Inputs& in) {
  const Shape shape = in.shape;
  const auto keep = static_cast<Real>(1 - in.drop_path_prob);
  const bool drops = in.drop_path_prob > 0;
  const Matrix<Real> d_branch = run.matrix<Real>(shape.rows(), shape.channels);
  run.for_each(
      {shape.batch, shape.tokens(), shape.channels}, NEARLIGHT_LAMBDA(Index b, Index t, Index c) {
        d_branch((b * shape.tokens()) + t, c) =
            in.grad_output(b, t, c) * (drops ? in.drop_mask(b, 0) / keep : 1);
      });
  return d_branch;
}

/// For output = input·weightᵀ + bias.
template <typename Real>
Matrix<Real> linear_backward(Executor& run, Matrix<Real> d_output, Matrix<Real> input, Matrix<float> weight,
                             Matrix<Real> d_weight, Matrix<Real> d_bias) {
  const Matrix<Real> d_input = run.matrix<Real>(input.rows, input.columns);
  run.multiply(d_input, d_output, factor<Real>(run, weight));
  run.multiply(d_weight, d_output, input, Transpose::left);
  sum_columns(run, d_bias.data, d_output);
  return d_input;
}

/// For R = A + γ·A·n + β, where A = gelu(Z), g = ‖A‖ over a sample, m = mean_k g + ε and n = g/m.
/// `d` comes as the gradient of R and leaves as that of Z.
template <typename Real>
void grn_and_gelu_backward(Executor& run, const Inputs& in, const Gradients<Real>& grad, Matrix<Real> d) {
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

  const Matrix<Real> q = run.matrix<Real>(batch, hidden);
  run.for_each(
      {1, batch, hidden}, NEARLIGHT_LAMBDA(Index, Index b, Index k) {
        const Real g = in.global_features(b, k);
        const Real m = in.gf_mean(b, 0) + eps;
        const Real d_n = in.grn_weight(0, k) * s(b, k);
        // The true gradient sums d_m over k, since every channel shares m. The benchmark does not.
        const Real d_m = -d_n * g / (m * m);
        q(b, k) = ((d_n / m) + (d_m / static_cast<Real>(hidden))) / (g + eps);
      });
  run.for_each(
      {batch, tokens, hidden}, NEARLIGHT_LAMBDA(Index b, Index t, Index k) {
        const Index row = (b * tokens) + t;
        const Real gain = 1 + (static_cast<Real>(in.grn_weight(0, k)) * in.norm_features(b, k));
        const Real d_a = (d(row, k) * gain) + (in.x_gelu(row, k) * q(b, k));
        d(row, k) = d_a * Gelu<Real>::derivative(in.x_expanded(row, k));
      });
}

/// For x̂·weight + bias, where x̂ = (u − mean_c u)/√(var_c u + ε). The result is in NCHW order.
template <typename Real>
Image<Real> layer_norm_backward(Executor& run, const Inputs& in, const Gradients<Real>& grad,
                                Matrix<Real> d) {
  const Index tokens = in.shape.tokens();
  const Index channels = in.shape.channels;
  const auto eps = static_cast<Real>(in.eps);
  const Matrix<Real> normalized = token_rows<Real>(run, in.shape, in.x_normalized);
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
  const Image<Real> d_u{run.matrix<Real>(d.rows, channels).data, channels * tokens, 1, tokens};
  run.for_each(
      {in.shape.batch, channels, tokens}, NEARLIGHT_LAMBDA(Index b, Index c, Index t) {
        const Index row = (b * tokens) + t;
        const Real e = d(row, c) * in.layernorm_weight(0, c);
        const Real shared =
            (sums(row, 0) + (in.x_normalized(b, t, c) * sums(row, 1))) / static_cast<Real>(channels);
        d_u(b, t, c) = (e - shared) / std::sqrt(in.var(b, t) + eps);
      });
  return d_u;
}

/// For u = depthwise7x7(x) + bias. The gradient of x also gets the residual connection's.
template <typename Real>
void depthwise_backward(Executor& run, const Inputs& in, const Gradients<Real>& grad, Image<Real> d_u) {
  const Shape shape = in.shape;
  const Index tokens = shape.tokens();
  const kit::Extent per_channel{shape.channels, shape.rows(), 1};
  run.sum(
      grad.dwconv_bias.data, per_channel,
      NEARLIGHT_LAMBDA(Index c, Index row, Index) { return d_u(row / tokens, row % tokens, c); });
  run.sum_several<kTaps>(
      grad.dwconv_weight.data, per_channel, NEARLIGHT_LAMBDA(Index c, Index row, Index, Real * totals) {
        const Index b = row / tokens;
        const Index t = row % tokens;
        const Real d = d_u(b, t, c);
        for_each_tap(shape, t, [&](int tap, Index near) { totals[tap] += d * in.residual(b, near, c); });
      });
  run.for_each(
      {shape.batch, shape.channels, tokens}, NEARLIGHT_LAMBDA(Index b, Index c, Index t) {
        Real d_x = 0;
        for_each_tap(shape, t, [&](int tap, Index near) {
          d_x += d_u(b, near, c) * in.dwconv_weight(c, kTaps - 1 - tap);
        });
        grad.x(b, t, c) = in.grad_output(b, t, c) + d_x;
      });
}

template <typename Real>
void backward(Executor& run, kit::TensorList inputs, kit::TensorList outputs,
              const nearlight_task_context& /*context*/) {
  const Inputs in = read_inputs(inputs);
  const Gradients<Real> grad = read_gradients<Real>(outputs, in.shape);
  const Matrix<Real> d_branch = drop_path_backward<Real>(run, in);
  const Matrix<Real> d_hidden = linear_backward(run, d_branch, factor<Real>(run, in.x_grn), in.pwconv2_weight,
                                                grad.pwconv2_weight, grad.pwconv2_bias);
  grn_and_gelu_backward(run, in, grad, d_hidden);
  const Matrix<Real> d_ln = linear_backward(run, d_hidden, token_rows<Real>(run, in.shape, in.x_ln),
                                            in.pwconv1_weight, grad.pwconv1_weight, grad.pwconv1_bias);
  depthwise_backward(run, in, grad, layer_norm_backward(run, in, grad, d_ln));
}

}  // namespace nearlight::tasks::convnext
