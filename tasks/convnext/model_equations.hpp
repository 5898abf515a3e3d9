// The block as models use it, layer by layer, with activations stored as `T`. With double it is the
// reference, and with Bfloat16 the baseline.
#pragma once

#include "convnext/backward_steps.hpp"
#include "convnext/model_inputs.hpp"

namespace nearlight::tasks::convnext {

/// The depthwise filters, stored so that neighbouring channels are neighbours.
struct Filters {
  Matrix<float> by_tap;

  NEARLIGHT_HOST_DEVICE float operator()(Index c, Index tap) const { return by_tap(tap, c); }
};

inline Filters filters_of(Executor& run, Matrix<float> weight) {
  const Matrix<float> by_tap = run.matrix<float>(kTaps, weight.rows);
  run.for_each(
      {1, kTaps, weight.rows},
      NEARLIGHT_LAMBDA(Index, Index tap, Index c) { by_tap(tap, c) = weight(c, tap); });
  return {by_tap};
}

/// What the forward pass leaves, under the names that backward_steps.hpp reads.
template <typename T>
struct Trace {
  using Images = Nhwc;
  template <typename Real>
  using Activation = ErfGelu<Real>;
  static constexpr bool kTrueGradient = true;

  Shape shape{};
  Image<Bfloat16> residual{};
  Filters dwconv_weight{};
  Matrix<float> layernorm_weight{}, grn_weight{};
  double eps = 1e-6;
  bool training = false;  ///< if not, x_normalized and x_expanded are left unfinished

  Image<Bfloat16> grad_output{};
  Image<T> x_normalized{};
  Matrix<T> x_ln{}, x_expanded{}, x_gelu{}, x_grn{};
  Matrix<RealOf<T>> var{}, global_features{}, gf_mean{}, norm_features{};
};

template <typename T>
Trace<T> allocate_trace(Executor& run, const ModelInputs& in, bool training) {
  const Shape shape = in.shape;
  const auto per_token = [&](Index columns) { return run.matrix<T>(shape.rows(), columns); };
  const auto per_sample = [&](Index columns) { return run.matrix<RealOf<T>>(shape.batch, columns); };
  return {.shape = shape,
          .residual = in.x,
          .dwconv_weight = filters_of(run, in.dwconv_weight),
          .layernorm_weight = in.norm_weight,
          .grn_weight = in.grn_weight,
          .training = training,
          .x_normalized = Nhwc::image(per_token(shape.channels).data, shape),
          .x_ln = per_token(shape.channels),
          .x_expanded = per_token(shape.hidden),
          .x_gelu = per_token(shape.hidden),
          .x_grn = per_token(shape.hidden),
          .var = per_sample(shape.tokens()),
          .global_features = per_sample(shape.hidden),
          .gf_mean = per_sample(1),
          .norm_features = per_sample(shape.hidden)};
}

template <typename T>
void depthwise_and_layer_norm(Executor& run, const ModelInputs& in, const Trace<T>& trace) {
  using Real = RealOf<T>;
  const Shape shape = in.shape;
  const Index tokens = shape.tokens();
  const auto channels = static_cast<Real>(shape.channels);
  const auto eps = static_cast<Real>(trace.eps);
  const Matrix<T> u{trace.x_normalized.data, shape.rows(), shape.channels};  // x̂ takes its place
  run.for_each(
      Nhwc::each_element(shape), NEARLIGHT_LAMBDA(Index b, Index t, Index c) {
        Real sum = in.dwconv_bias(0, c);
        for_each_tap(shape, t, [&](int tap, Index near) {
          sum += static_cast<Real>(trace.dwconv_weight(c, tap)) * in.x(b, near, c);
        });
        u((b * tokens) + t, c) = sum;
      });

  const kit::Extent per_token{u.rows, u.columns, 1};
  const Matrix<Real> mean = run.matrix<Real>(u.rows, 1);
  run.sum(mean.data, per_token, NEARLIGHT_LAMBDA(Index row, Index c, Index) { return u(row, c) / channels; });
  run.sum(
      trace.var.data, per_token, NEARLIGHT_LAMBDA(Index row, Index c, Index) {
        const Real centred = u(row, c) - mean(row, 0);
        return centred * centred / channels;
      });
  run.for_each(
      Nhwc::each_element(shape), NEARLIGHT_LAMBDA(Index b, Index t, Index c) {
        const Index row = (b * tokens) + t;
        const Real normalized = (u(row, c) - mean(row, 0)) / std::sqrt(trace.var(b, t) + eps);
        if (trace.training) u(row, c) = normalized;
        trace.x_ln(row, c) = (normalized * in.norm_weight(0, c)) + in.norm_bias(0, c);
      });
}

template <typename T>
void expand_and_grn(Executor& run, const ModelInputs& in, const Trace<T>& trace) {
  using Real = RealOf<T>;
  const Index tokens = in.shape.tokens();
  run.multiply(trace.x_expanded, trace.x_ln, factor<T>(run, in.expand_weight), Transpose::right);
  run.for_each(
      {1, in.shape.rows(), in.shape.hidden}, NEARLIGHT_LAMBDA(Index, Index row, Index k) {
        const Real z = trace.x_expanded(row, k) + in.expand_bias(0, k);
        if (trace.training) trace.x_expanded(row, k) = z;
        trace.x_gelu(row, k) = ErfGelu<Real>::value(z);
      });
  grn_statistics<Real>(run, trace);
  run.for_each(
      {in.shape.batch, tokens, in.shape.hidden}, NEARLIGHT_LAMBDA(Index b, Index t, Index k) {
        const Index row = (b * tokens) + t;
        const Real gain = 1 + (in.grn_weight(0, k) * trace.norm_features(b, k));
        trace.x_grn(row, k) = (trace.x_gelu(row, k) * gain) + in.grn_bias(0, k);
      });
}

template <typename T>
void project(Executor& run, const ModelInputs& in, Matrix<T> x_grn, Image<T> y) {
  const Index tokens = in.shape.tokens();
  const Matrix<T> branch = run.matrix<T>(in.shape.rows(), in.shape.channels);
  run.multiply(branch, x_grn, factor<T>(run, in.project_weight), Transpose::right);
  run.for_each(
      Nhwc::each_element(in.shape), NEARLIGHT_LAMBDA(Index b, Index t, Index c) {
        y(b, t, c) = in.x(b, t, c) + (branch((b * tokens) + t, c) + in.project_bias(0, c));
      });
}

template <typename T>
Trace<T> forward(Executor& run, const ModelInputs& in, const TensorView& y, bool training) {
  const Trace<T> trace = allocate_trace<T>(run, in, training);
  depthwise_and_layer_norm(run, in, trace);
  expand_and_grn(run, in, trace);
  project(run, in, trace.x_grn, image_of_bchw<T>(y, in.shape));
  return trace;
}

template <typename T>
void infer(Executor& run, kit::TensorList inputs, kit::TensorList outputs,
           const nearlight_task_context& /*context*/) {
  forward<T>(run, read_model_inputs(inputs), outputs.next(), false);
}

template <typename T>
void train(Executor& run, kit::TensorList inputs, kit::TensorList outputs,
           const nearlight_task_context& /*context*/) {
  const ModelInputs in = read_model_inputs(inputs);
  Trace<T> trace = forward<T>(run, in, outputs.next(), true);
  trace.grad_output = image_of_bchw<Bfloat16>(inputs.next(), in.shape);
  const Gradients<T> grad = read_gradients<T>(outputs, in.shape);
  const Matrix<T> d_hidden =
      linear_backward(run, token_rows<T>(run, in.shape, trace.grad_output), trace.x_grn, in.project_weight,
                      grad.pwconv2_weight, grad.pwconv2_bias);
  grn_and_gelu_backward(run, trace, grad, d_hidden);
  const Matrix<T> d_ln =
      linear_backward(run, d_hidden, trace.x_ln, in.expand_weight, grad.pwconv1_weight, grad.pwconv1_bias);
  depthwise_backward(run, trace, grad, layer_norm_backward(run, trace, grad, d_ln));
}

}  // namespace nearlight::tasks::convnext
