// The arguments of task.toml, by name.
#pragma once

#include "convnext/block.hpp"

namespace nearlight::tasks::convnext {

/// What the forward pass was given and what it left.
struct Inputs {
  using Images = Nchw;
  template <typename Real>
  using Activation = Gelu<Real>;
  static constexpr bool kTrueGradient = false;

  Shape shape;
  Image<float> grad_output, residual, x_dwconv, x_nhwc;
  Matrix<float> mean, var;
  Image<float> x_normalized, x_ln;
  Matrix<float> x_expanded, x_gelu, global_features, gf_mean, norm_features, x_grn_scaled, x_grn;
  Matrix<float> dwconv_weight, layernorm_weight, pwconv1_weight, grn_weight, pwconv2_weight, drop_mask;
  double drop_path_prob, eps;
};

inline Shape read_shape(kit::TensorList list) {
  constexpr int kPlaceOfExpanded = 8;
  const TensorView image = list.next();
  TensorView expanded;
  for (int place = 1; place <= kPlaceOfExpanded; ++place) expanded = list.next();
  if (image.rank() != 4 || expanded.rank() != 4)
    throw InvalidArgument("grad_output and x_expanded must have four axes");
  return {image.shape[0], image.shape[2], image.shape[3], image.shape[1], expanded.shape[3]};
}

inline Inputs read_inputs(kit::TensorList list) {
  const Shape shape = read_shape(list);
  const Index b = shape.batch;
  const Index n = shape.rows();
  const Index c = shape.channels;
  const Index k = shape.hidden;
  const auto bchw = [&] { return image_of_bchw<float>(list.next(), shape); };
  const auto bhwc = [&] { return image_of_bhwc<float>(list.next(), shape); };
  const auto matrix = [&](Index rows, Index columns) { return as_matrix<float>(list.next(), rows, columns); };
  return {.shape = shape,
          .grad_output = bchw(),
          .residual = bchw(),
          .x_dwconv = bchw(),
          .x_nhwc = bhwc(),
          .mean = matrix(b, shape.tokens()),
          .var = matrix(b, shape.tokens()),
          .x_normalized = bhwc(),
          .x_ln = bhwc(),
          .x_expanded = matrix(n, k),
          .x_gelu = matrix(n, k),
          .global_features = matrix(b, k),
          .gf_mean = matrix(b, 1),
          .norm_features = matrix(b, k),
          .x_grn_scaled = matrix(n, k),
          .x_grn = matrix(n, k),
          .dwconv_weight = matrix(c, kTaps),
          .layernorm_weight = matrix(1, c),
          .pwconv1_weight = matrix(k, c),
          .grn_weight = matrix(1, k),
          .pwconv2_weight = matrix(c, k),
          .drop_mask = matrix(b, 1),
          .drop_path_prob = list.next_scalar(),
          .eps = list.next_scalar()};
}

}  // namespace nearlight::tasks::convnext
