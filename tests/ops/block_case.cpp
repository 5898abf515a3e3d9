#include "ops/block_case.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

namespace nearlight::test {
namespace {

Dims channels_last() { return {0, 2, 3, 1}; }

std::int64_t extent(std::size_t value) { return static_cast<std::int64_t>(value); }

std::array<Dims, kParameterCount> parameter_shapes(const BlockShape& shape) {
  const std::int64_t c = extent(shape.channels);
  const std::int64_t k = extent(shape.hidden);
  return {{{c, 1, 7, 7}, {c}, {c}, {c}, {k, c}, {k}, {k}, {k}, {c, k}, {c}}};
}

convnext::Parameters views_of(const std::array<DeviceTensor, kParameterCount>& p) {
  return {p[kWd].view(), p[kBd].view(),    p[kWl].view(),   p[kBl].view(), p[kW1].view(),
          p[kB1].view(), p[kGamma].view(), p[kBeta].view(), p[kW2].view(), p[kB2].view()};
}

DeviceTensor filled(DeviceTensor tensor, const Values& values, const Dims& order = {}) {
  tensor.write(values, order);
  return tensor;
}

// For 16-bit types, about three roundings.
double error_limit(DType branch) {
  if (branch == DType::f32) return 1e-5;
  return branch == DType::bf16 ? 8e-3 : 1e-3;
}

}  // namespace

Values random_values(std::size_t count, double deviation, unsigned seed, double mean) {
  std::mt19937 generator(seed);
  std::normal_distribution<double> normal(mean, deviation);
  Values values(count);
  for (double& value : values) value = static_cast<float>(normal(generator));
  return values;
}

BlockInputs random_block(const BlockShape& shape, convnext::Gelu gelu, unsigned seed) {
  const std::size_t c = shape.channels;
  const std::size_t k = shape.hidden;
  auto next = [stream = seed * 100](std::size_t count, double deviation, double mean = 0) mutable {
    return random_values(count, deviation, stream++, mean);
  };
  BlockInputs in{
      .shape = shape,
      .gelu = gelu,
      .x = next(shape.tokens() * c, 1),
      .sample_scale = next(shape.batch, 0.05, 1.1),
      .parameters = {next(c * 49, 1.0 / 7), next(c, 0.3), next(c, 0.1, 1), next(c, 0.3),
                     next(k * c, std::sqrt(2 / static_cast<double>(c))), next(k, 0.3), next(k, 0.2, 1),
                     next(k, 0.3), next(c * k, std::sqrt(2 / static_cast<double>(k))), next(c, 0.3)}};
  if (shape.batch >= 3) in.sample_scale[1] = 0;
  return in;
}

BackwardCase::BackwardCase(Device device, BlockInputs inputs, const Storage& storage, double grad_scale)
    : inputs_(std::move(inputs)), storage_(storage), options_{.gelu = inputs_.gelu} {
  const BlockShape& s = inputs_.shape;
  inputs_.x = rounded(inputs_.x, storage.residual);
  grad_y_values_ = rounded(random_values(inputs_.x.size(), grad_scale, 7), storage.residual);
  BlockForward saved = reference_forward(inputs_);
  saved.normalized = rounded(saved.normalized, storage.branch);
  saved.expanded = rounded(saved.expanded, storage.branch);
  expected_ = reference_backward(inputs_, saved, grad_y_values_);

  const std::int64_t b = extent(s.batch);
  const std::int64_t h = extent(s.height);
  const std::int64_t w = extent(s.width);
  const auto image = [&](DType dtype, unsigned bit) {
    return DeviceTensor(device, dtype, {b, extent(s.channels), h, w},
                        (storage.nchw & bit) != 0 ? Dims{} : channels_last());
  };
  x_ = filled(image(storage.residual, 1), inputs_.x, channels_last());
  normalized_ = filled(image(storage.branch, 2), saved.normalized, channels_last());
  grad_y_ = filled(image(storage.residual, 4), grad_y_values_, channels_last());
  grad_x_ = image(storage.residual, 8);
  rstd_ = filled({device, DType::f32, {b, h, w}}, saved.rstd);
  expanded_ = filled({device, storage.branch, {b, h, w, extent(s.hidden)}}, saved.expanded);
  global_norm_ = filled({device, DType::f32, {b, extent(s.hidden)}}, saved.global_norm);
  sample_scale_ = filled({device, DType::f32, {b}}, inputs_.sample_scale);
  for (std::size_t p = 0; p < kParameterCount; ++p) {
    parameters_.at(p) = filled({device, DType::f32, parameter_shapes(s).at(p)}, inputs_.parameters.at(p));
    grad_parameters_.at(p) = {device, DType::f32, parameter_shapes(s).at(p)};
  }
  arguments_ = {.grad_y = grad_y_.view(),
                .x = x_.view(),
                .parameters = views_of(parameters_),
                .saved = {normalized_.view(), rstd_.view(), expanded_.view(), global_norm_.view()},
                .sample_scale = sample_scale_.view(),
                .grad_x = grad_x_.view(),
                .grad_parameters = views_of(grad_parameters_)};
}

Buffer BackwardCase::poisoned_workspace(std::size_t bytes) const {
  const Device device = x_.view().device;
  const auto poison = [&](const TensorView& view) {
    fill_bytes(view.data, device, 0xff, static_cast<std::size_t>(view.elements()) * size_of(view.dtype));
  };
  poison(grad_x_.view());
  for (const DeviceTensor& gradient : grad_parameters_) poison(gradient.view());
  Buffer workspace(device, bytes);
  fill_bytes(workspace.data(), device, 0xff, bytes);
  synchronize(device);
  return workspace;
}

void BackwardCase::set_grad_y(std::size_t index, double value) {
  grad_y_values_.at(index) = value;
  grad_y_.write(grad_y_values_, channels_last());
}

void BackwardCase::run(const std::string& variant, StreamView stream) const {
  convnext::Options options = options_;
  options.variant = variant;
  const Buffer workspace = poisoned_workspace(convnext::backward_workspace_bytes(arguments_, options));
  convnext::backward(arguments_, {stream, workspace.data(), workspace.bytes()}, options);
  synchronize(x_.view().device);
}

BlockGradients BackwardCase::results() const {
  BlockGradients results{.x = grad_x_.read(channels_last()), .parameters = {}};
  for (std::size_t p = 0; p < kParameterCount; ++p) results.parameters.at(p) = grad_parameters_.at(p).read();
  return results;
}

void BackwardCase::expect_right() const {
  const BlockGradients actual = results();
  const BlockShape& s = inputs_.shape;
  SCOPED_TRACE(testing::Message() << "B=" << s.batch << " H=" << s.height << " W=" << s.width
                                  << " C=" << s.channels << " K=" << s.hidden << " "
                                  << name_of(storage_.branch) << " nchw=" << storage_.nchw);
  EXPECT_LE(relative_error(actual.x, expected_.x), error_limit(storage_.branch)) << "grad_x";
  for (std::size_t p = 0; p < kParameterCount; ++p) {
    EXPECT_LE(relative_error(actual.parameters.at(p), expected_.parameters.at(p)),
              error_limit(storage_.branch))
        << kParameterNames.at(p);
  }
}

}  // namespace nearlight::test
