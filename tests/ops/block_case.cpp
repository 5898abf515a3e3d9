#include "ops/block_case.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

namespace nearlight::test {
namespace {

Dims channels_last() { return {0, 2, 3, 1}; }

std::int64_t extent(std::size_t value) { return static_cast<std::int64_t>(value); }

std::array<Dims, kParameterCount> parameter_shapes(const BlockShape& shape) {
  const std::int64_t c = extent(shape.channels);
  const std::int64_t k = extent(shape.hidden);
  return {{{c, 1, extent(shape.down.count), extent(shape.across.count)},
           {c},
           {c},
           {c},
           {k, c},
           {k},
           {k},
           {k},
           {c, k},
           {c},
           {c}}};
}

convnext::FilterPlacement placement_of(const Taps& taps) {
  return {.dilation = static_cast<int>(taps.dilation), .padding = static_cast<int>(taps.padding)};
}

void poison(const TensorView& view) {
  fill_bytes(view.data, view.device, 0xff, static_cast<std::size_t>(view.elements()) * size_of(view.dtype));
}

Buffer poisoned(Device device, std::size_t bytes) {
  Buffer buffer(device, bytes);
  fill_bytes(buffer.data(), device, 0xff, bytes);
  synchronize(device);
  return buffer;
}

Storage with_nhwc_normalized(Storage storage) {
  storage.nchw &= ~2U;
  return storage;
}

DeviceTensor filled(DeviceTensor tensor, const Values& values, const Dims& order = {}) {
  tensor.write(values, order);
  return tensor;
}

// Each scale serves an equal share of the values.
Values random_gradient(std::size_t count, const Values& scales) {
  Values values = random_values(count, 1, 7);
  for (std::size_t i = 0; i < count; ++i) values[i] *= scales[i * scales.size() / count];
  return values;
}

// For 16-bit types, about three roundings.
double error_limit(const Storage& storage) {
  if (storage.branch == DType::f32) return storage.precision == convnext::Precision::fast ? 7e-4 : 1e-5;
  return storage.branch == DType::bf16 ? 8e-3 : 1e-3;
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
  BlockInputs in{.shape = shape,
                 .gelu = gelu,
                 .x = next(shape.tokens() * c, 1),
                 .sample_scale = next(shape.batch, 0.05, 1.1),
                 .parameters = {next(c * shape.taps(), 1 / std::sqrt(static_cast<double>(shape.taps()))),
                                next(c, 0.3),
                                next(c, 0.1, 1),
                                next(c, 0.3),
                                next(k * c, std::sqrt(2 / static_cast<double>(c))),
                                next(k, 0.3),
                                next(k, 0.2, 1),
                                next(k, 0.3),
                                next(c * k, std::sqrt(2 / static_cast<double>(k))),
                                next(c, 0.3),
                                {}}};
  if (shape.batch >= 3) in.sample_scale[1] = 0;
  return in;
}

BlockInputs with_layer_scale(BlockInputs inputs, double size) {
  inputs.parameters[kLambda] = random_values(inputs.shape.channels, size / 2, 3, size);
  return inputs;
}

BlockInputs without_grn(BlockInputs inputs) {
  inputs.parameters[kGamma].clear();
  inputs.parameters[kBeta].clear();
  return inputs;
}

DeviceBlock::DeviceBlock(Device device, BlockInputs inputs, const Storage& storage)
    : device_(device),
      inputs_(std::move(inputs)),
      storage_(storage),
      options_{.gelu = inputs_.gelu,
               .precision = storage.precision,
               .norm = inputs_.norm,
               .vertical = placement_of(inputs_.shape.down),
               .horizontal = placement_of(inputs_.shape.across)} {
  const BlockShape& s = inputs_.shape;
  const std::int64_t b = extent(s.batch);
  inputs_.x = rounded(inputs_.x, storage.residual);
  if (!storage.drop_path) inputs_.sample_scale.assign(s.batch, 1);
  x_ = filled(image(storage.residual, 1), inputs_.x, channels_last());
  sample_scale_ = filled({device, DType::f32, {b}}, inputs_.sample_scale);
  if (!inputs_.pixel_tokens.empty()) {
    const std::size_t bytes = inputs_.pixel_tokens.size() * sizeof(std::int32_t);
    pixel_tokens_ = Buffer(device, bytes);
    copy_bytes(pixel_tokens_.data(), device, inputs_.pixel_tokens.data(), Device::cpu(), bytes);
    synchronize(device);
  }
  normalized_ = image(storage.branch, 2);
  rstd_ = {device, DType::f32, {b, extent(s.height), extent(s.width)}};
  expanded_ = {device, storage.branch, {b, extent(s.height), extent(s.width), extent(s.hidden)}};
  global_norm_ = {device, DType::f32, {b, extent(s.hidden)}};
  for (std::size_t p = 0; p < kParameterCount; ++p) {
    const Values& values = inputs_.parameters.at(p);
    parameters_.at(p) =
        filled({device, DType::f32, values.empty() ? Dims{0} : parameter_shapes(s).at(p)}, values);
  }
}

DeviceTensor DeviceBlock::image(DType dtype, unsigned nchw_bit) const {
  const BlockShape& s = inputs_.shape;
  return {device_,
          dtype,
          {extent(s.batch), extent(s.channels), extent(s.height), extent(s.width)},
          (storage_.nchw & nchw_bit) != 0 ? Dims{} : channels_last()};
}

convnext::Parameters DeviceBlock::views_of(const Tensors& tensors) const {
  const auto view = [&](Parameter p) { return tensors.at(p).view(); };
  const auto if_given = [&](Parameter p) {
    return inputs_.parameters.at(p).empty() ? std::nullopt : std::optional(view(p));
  };
  return {view(kWd),        view(kBd),       view(kWl), view(kBl), view(kW1),        view(kB1),
          if_given(kGamma), if_given(kBeta), view(kW2), view(kB2), if_given(kLambda)};
}

convnext::Saved DeviceBlock::saved_views() const {
  return {normalized_.view(), rstd_.view(), storage_.saves_expanded ? expanded_.view() : TensorView{},
          inputs_.has_grn() ? std::optional(global_norm_.view()) : std::nullopt};
}

std::optional<TensorView> DeviceBlock::sample_scale_view() const {
  return storage_.drop_path ? std::optional(sample_scale_.view()) : std::nullopt;
}

std::optional<TensorView> DeviceBlock::pixel_tokens_view() const {
  if (inputs_.pixel_tokens.empty()) return std::nullopt;
  const std::size_t rows = inputs_.pixel_tokens.size() / inputs_.shape.batch / inputs_.mask_width;
  return TensorView::row_major(pixel_tokens_.data(), DType::i32, device_,
                               {extent(inputs_.shape.batch), extent(rows), extent(inputs_.mask_width)});
}

std::string DeviceBlock::description() const {
  return to_string(x_.view().shape) + " K=" + std::to_string(inputs_.shape.hidden) + " " +
         std::string(name_of(storage_.branch)) + " on " + std::string(name_of(storage_.residual)) +
         " nchw=" + std::to_string(storage_.nchw) +
         (storage_.precision == convnext::Precision::fast ? " fast" : "");
}

ForwardCase::ForwardCase(Device device, BlockInputs inputs, Storage storage)
    : DeviceBlock(device, std::move(inputs), with_nhwc_normalized(storage)),
      expected_(reference_forward(inputs_)),
      y_(image(storage.residual, 8)) {}

convnext::ForwardArguments ForwardCase::arguments(bool training) const {
  return {.x = x_.view(),
          .parameters = views_of(parameters_),
          .sample_scale = sample_scale_view(),
          .branch_dtype = storage_.branch,
          .y = y_.view(),
          .saved = training ? std::optional(saved_views()) : std::nullopt,
          .pixel_tokens = pixel_tokens_view()};
}

void ForwardCase::run(const std::string& variant, bool training, const Caller& caller) const {
  convnext::Options options = options_;
  options.variant = variant;
  for (const DeviceTensor* result : {&y_, &normalized_, &rstd_, &expanded_, &global_norm_})
    poison(result->view());
  const Buffer workspace = poisoned(device_, convnext::forward_workspace_bytes(arguments(training), options));
  caller([&](StreamView stream) {
    convnext::forward(arguments(training), {stream, workspace.data(), workspace.bytes()}, options);
  });
  synchronize(device_);
}

Values ForwardCase::y() const { return y_.read(channels_last()); }

void ForwardCase::expect_right(bool training) const {
  SCOPED_TRACE(description());
  const auto less_x = [&](Values values) {
    std::ranges::transform(values, inputs_.x, values.begin(), std::minus<>());
    return values;
  };
  const double limit = error_limit(storage_);
  EXPECT_LE(relative_error(less_x(y()), less_x(expected_.y)), limit) << "y - x";
  if (!training) return;
  EXPECT_LE(relative_error(normalized_.read(channels_last()), expected_.normalized), limit) << "normalized";
  EXPECT_LE(relative_error(rstd_.read(), expected_.rstd), limit) << "rstd";
  if (storage_.saves_expanded) {
    EXPECT_LE(relative_error(expanded_.read(), expected_.expanded), limit) << "expanded";
  }
  if (inputs_.has_grn()) {
    EXPECT_LE(relative_error(global_norm_.read(), expected_.global_norm), limit) << "global_norm";
  }
}

BackwardCase::BackwardCase(Device device, BlockInputs inputs, const Storage& storage, double grad_scale)
    : BackwardCase(device, std::move(inputs), storage, Values{grad_scale}) {}

BackwardCase::BackwardCase(Device device, BlockInputs inputs, const Storage& storage,
                           const Values& grad_scales)
    : DeviceBlock(device, std::move(inputs), storage),
      grad_y_values_(rounded(random_gradient(inputs_.x.size(), grad_scales), storage.residual)),
      grad_y_(filled(image(storage.residual, 4), grad_y_values_, channels_last())),
      grad_x_(image(storage.residual, 8)) {
  BlockForward saved = reference_forward(inputs_);
  saved.normalized = rounded(saved.normalized, storage.branch);
  if (storage.saves_expanded) saved.expanded = rounded(saved.expanded, storage.branch);
  expected_ = reference_backward(inputs_, saved, grad_y_values_);
  normalized_.write(saved.normalized, channels_last());
  rstd_.write(saved.rstd);
  expanded_.write(saved.expanded);
  global_norm_.write(saved.global_norm);
  for (std::size_t p = 0; p < kParameterCount; ++p)
    grad_parameters_.at(p) = {device, DType::f32, parameters_.at(p).view().shape};
  arguments_ = {.grad_y = grad_y_.view(),
                .x = x_.view(),
                .parameters = views_of(parameters_),
                .saved = saved_views(),
                .sample_scale = sample_scale_view(),
                .grad_x = grad_x_.view(),
                .grad_parameters = views_of(grad_parameters_),
                .pixel_tokens = pixel_tokens_view()};
}

Buffer BackwardCase::poisoned_workspace(std::size_t bytes) const {
  poison(grad_x_.view());
  for (const DeviceTensor& gradient : grad_parameters_) poison(gradient.view());
  return poisoned(device_, bytes);
}

void BackwardCase::want_only(convnext::Gradients wanted) {
  arguments_.wanted = wanted;
  if (wanted == convnext::Gradients::parameters) arguments_.grad_x = {};
  if (wanted != convnext::Gradients::input) return;
  arguments_.grad_parameters = {};
  poison(x_.view());
}

void BackwardCase::leave_out_filter() {
  arguments_.grad_parameters.dwconv_weight = arguments_.grad_parameters.dwconv_bias = {};
  poison(x_.view());
}

void BackwardCase::set_grad_y(std::size_t index, double value) {
  grad_y_values_.at(index) = value;
  grad_y_.write(grad_y_values_, channels_last());
}

void BackwardCase::run(const std::string& variant, const Caller& caller) const {
  convnext::Options options = options_;
  options.variant = variant;
  const Buffer workspace = poisoned_workspace(convnext::backward_workspace_bytes(arguments_, options));
  caller([&](StreamView stream) {
    convnext::backward(arguments_, {stream, workspace.data(), workspace.bytes()}, options);
  });
  synchronize(device_);
}

BlockGradients BackwardCase::results() const {
  BlockGradients results{.x = grad_x_.read(channels_last()), .parameters = {}};
  for (std::size_t p = 0; p < kParameterCount; ++p) results.parameters.at(p) = grad_parameters_.at(p).read();
  return results;
}

void BackwardCase::expect_right() const {
  const BlockGradients actual = results();
  SCOPED_TRACE(description());
  if (arguments_.wanted != convnext::Gradients::parameters) {
    EXPECT_LE(relative_error(actual.x, expected_.x), error_limit(storage_)) << "grad_x";
  }
  if (arguments_.wanted == convnext::Gradients::input) return;
  const bool lacks_filter = arguments_.grad_parameters.dwconv_weight.rank() == 0;
  for (std::size_t p = lacks_filter ? 2 : 0; p < kParameterCount; ++p) {
    EXPECT_LE(relative_error(actual.parameters.at(p), expected_.parameters.at(p)), error_limit(storage_))
        << kParameterNames.at(p);
  }
}

}  // namespace nearlight::test
