// The benchmark's backward pass, layer by layer, from the last to the first. In float64 it is the reference
// and in float32 the baseline.
#pragma once

#include "convnext/backward/arguments.hpp"
#include "convnext/backward_steps.hpp"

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
