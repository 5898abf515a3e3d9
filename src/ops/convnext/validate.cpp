#include "ops/convnext/validate.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <limits>
#include <string>

namespace nearlight::convnext {
namespace {

// Leaves room to round a token count up to a tile.
constexpr std::int64_t kMostTokens = std::numeric_limits<int>::max() - (1 << 20);
constexpr std::int64_t kMostChannels = 1 << 15;
constexpr std::int64_t kChannelMultiple = 8;
constexpr int kMostDilation = 1 << 12;  // so that a filter's span stays within the room above

int check_width(const ArgumentChecker& check, std::string_view name, std::string_view what,
                std::int64_t count) {
  if (count == 0 || count % kChannelMultiple != 0 || count > kMostChannels) {
    check.fail(name, fmt::format("must have a positive multiple of {} {}, at most {}, but has {}",
                                 kChannelMultiple, what, kMostChannels, count));
  }
  return static_cast<int>(count);
}

// A float32 tensor that is present exactly where the parameter `leader` is.
float* check_with(const ArgumentChecker& check, std::string_view name,
                  const std::optional<TensorView>& tensor, const Dims& shape, std::string_view leader_name,
                  const std::optional<TensorView>& leader) {
  if (tensor.has_value() != leader.has_value()) {
    check.fail(name, fmt::format("must be {0}, since parameters.{1} is {0}", leader ? "given" : "left out",
                                 leader_name));
  }
  return tensor ? check.floats(name, *tensor, shape) : nullptr;
}

bool is_left_empty(const TensorView& tensor) { return tensor.rank() == 0 && tensor.data == nullptr; }

// `model` says which of the optional ones must be there.
template <class Float>
ParameterPointers<Float> check_parameters(const ArgumentChecker& check, std::string_view group,
                                          const Parameters& given, const Parameters& model,
                                          const Shape& shape, bool skips_filter = false) {
  std::array<char, 64> buffer{};
  char* const dot = std::ranges::copy(group, buffer.data()).out;
  *dot = '.';
  const auto full = [&](std::string_view name) {
    return std::string_view(buffer.data(), std::ranges::copy(name, dot + 1).out);
  };
  const int c = shape.channels;
  const int k = shape.hidden;
  return {
      .dwconv_weight = skips_filter ? nullptr
                                    : check.floats(full("dwconv_weight"), given.dwconv_weight,
                                                   {c, 1, shape.filter.rows.taps, shape.filter.columns.taps}),
      .dwconv_bias = skips_filter ? nullptr : check.floats(full("dwconv_bias"), given.dwconv_bias, {c}),
      .norm_weight = check.floats(full("norm_weight"), given.norm_weight, {c}),
      .norm_bias = check.floats(full("norm_bias"), given.norm_bias, {c}),
      .expand_weight = check.floats(full("expand_weight"), given.expand_weight, {k, c}),
      .expand_bias = check.floats(full("expand_bias"), given.expand_bias, {k}),
      .grn_weight =
          check_with(check, full("grn_weight"), given.grn_weight, {k}, "grn_weight", model.grn_weight),
      .grn_bias = check_with(check, full("grn_bias"), given.grn_bias, {k}, "grn_weight", model.grn_weight),
      .project_weight = check.floats(full("project_weight"), given.project_weight, {c, k}),
      .project_bias = check.floats(full("project_bias"), given.project_bias, {c}),
      .layer_scale =
          check_with(check, full("layer_scale"), given.layer_scale, {c}, "layer_scale", model.layer_scale)};
}

float* check_global_norm(const ArgumentChecker& check, const Saved& saved, const Parameters& parameters,
                         const Shape& shape) {
  return check_with(check, "saved.global_norm", saved.global_norm, {shape.batch, shape.hidden}, "grn_weight",
                    parameters.grn_weight);
}

bool lacks_expanded(const Saved& saved) { return is_left_empty(saved.expanded); }

void* check_saved_expanded(const ArgumentChecker& check, const Saved& saved, DType branch,
                           const Shape& shape) {
  return lacks_expanded(saved) ? nullptr
                               : check_expanded(check, "saved.expanded", saved.expanded, branch, shape);
}

SampleScale check_sample_scale(const ArgumentChecker& check, const std::optional<TensorView>& scale,
                               const Shape& shape) {
  return {.given = scale.has_value(),
          .values = scale ? check.floats("sample_scale", *scale, {shape.batch}) : nullptr};
}

void check_dtypes(const ArgumentChecker& check, std::string_view branch_name, DType branch, DType residual) {
  if (branch != DType::f32 && !check.device().is_cuda()) {
    check.fail(branch_name, fmt::format("must be float32 on the CPU, but is {}", name_of(branch)));
  }
  if (branch != DType::f32 && branch != DType::bf16 && branch != DType::f16) {
    check.fail(branch_name, fmt::format("must be float32, bfloat16 or float16, but is {}", name_of(branch)));
  }
  if (residual != DType::f32 && residual != branch) {
    check.fail("x", fmt::format("must be float32 or have the dtype of {}, {}, but is {}", branch_name,
                                name_of(branch), name_of(residual)));
  }
}

FilterAxis check_filter_axis(const ArgumentChecker& check, std::string_view name, std::int64_t taps,
                             const FilterPlacement& placement) {
  if (placement.dilation < 1 || placement.dilation > kMostDilation) {
    check.fail(fmt::format("{}.dilation", name),
               fmt::format("must be from 1 to {}, but is {}", kMostDilation, placement.dilation));
  }
  FilterAxis axis{.taps = static_cast<int>(taps), .dilation = placement.dilation};
  axis.padding = placement.padding.value_or(axis.span() / 2);
  if (axis.padding < 0 || axis.padding > axis.span()) {
    check.fail(fmt::format("{}.padding", name),
               fmt::format("must be from 0 to {}, for {} taps with dilation {}, but is {}", axis.span(), taps,
                           axis.dilation, axis.padding));
  }
  return axis;
}

PixelTokens check_mask(const ArgumentChecker& check, const TensorView& mask, const Shape& shape) {
  check.rank("pixel_tokens", mask, 3, "[B, rows, columns]");
  const std::int64_t rows = mask.shape[1];
  const std::int64_t columns = mask.shape[2];
  const std::int64_t least = std::max(shape.sample_tokens(), 1);
  const std::int64_t most = kMostTokens / std::max(shape.batch, 1);
  if (rows == 0 || columns > most / rows || rows * columns < least) {
    check.fail("pixel_tokens", fmt::format("must have {} to {} pixels a sample, but has shape {}", least,
                                           most, to_string(mask.shape)));
  }
  return {.height = static_cast<int>(rows),
          .width = static_cast<int>(columns),
          .values = static_cast<const std::int32_t*>(
              check.row_major("pixel_tokens", mask, DType::i32, {shape.batch, rows, columns}))};
}

template <class Arguments>
Shape check_block_shape(const ArgumentChecker& check, const Arguments& arguments, const Options& options) {
  constexpr std::string_view kName = "parameters.dwconv_weight";
  const Parameters& parameters = arguments.parameters;
  Shape shape = check_shape(check, "x", arguments.x, "parameters.expand_weight", parameters.expand_weight);
  check.rank(kName, parameters.dwconv_weight, 4, "[C, 1, rows, columns]");
  const Dims& extents = parameters.dwconv_weight.shape;
  if (std::min(extents[2], extents[3]) < 1 || std::max(extents[2], extents[3]) > kLongestFilter) {
    check.fail(kName, fmt::format("must have 1 to {} rows and columns, but has shape {}", kLongestFilter,
                                  to_string(extents)));
  }
  shape.filter = {.rows = check_filter_axis(check, "vertical", extents[2], options.vertical),
                  .columns = check_filter_axis(check, "horizontal", extents[3], options.horizontal)};
  if (arguments.pixel_tokens) shape.filter.mask = check_mask(check, *arguments.pixel_tokens, shape);
  return shape;
}

}  // namespace

Shape check_shape(const ArgumentChecker& check, std::string_view image_name, const TensorView& image,
                  std::string_view weight_name, const TensorView& weight) {
  check.rank(image_name, image, 4, "[B, C, H, W]");
  check.rank(weight_name, weight, 2, "[K, C]");
  std::int64_t tokens = 1;
  for (const std::int64_t extent : {image.shape[0], image.shape[2], image.shape[3]}) {
    if (extent > kMostTokens / tokens) {
      check.fail(image_name, fmt::format("must have at most {} tokens (B·H·W), but has shape {}", kMostTokens,
                                         to_string(image.shape)));
    }
    tokens *= std::max<std::int64_t>(extent, 1);
  }
  const int channels = check_width(check, image_name, "channels", image.shape[1]);
  // Before K is trusted, or a transposed weight would make every other argument look wrong.
  if (weight.shape[1] != channels) {
    check.fail(weight_name, fmt::format("must have shape [K, {}], since {} has {} channels, but has {}",
                                        channels, image_name, channels, to_string(weight.shape)));
  }
  return {.batch = static_cast<int>(image.shape[0]),
          .height = static_cast<int>(image.shape[2]),
          .width = static_cast<int>(image.shape[3]),
          .channels = channels,
          .hidden = check_width(check, weight_name, "hidden channels", weight.shape[0])};
}

Image check_image(const ArgumentChecker& check, std::string_view name, const TensorView& tensor, DType dtype,
                  const Shape& shape, AxisOrder order) {
  const bool channels_first = order == AxisOrder::channels_first;
  check.strided(name, tensor, dtype,
                channels_first ? Dims{shape.batch, shape.channels, shape.height, shape.width}
                               : Dims{shape.batch, shape.height, shape.width, shape.channels});
  check.aligned_on_gpu(name, tensor, kActivationAlignment);
  if ((channels_first ? tensor.permuted({0, 2, 3, 1}) : tensor).is_row_major()) {
    return {.data = tensor.data, .dtype = dtype, .layout = Layout::nhwc};
  }
  if (!(channels_first ? tensor : tensor.permuted({0, 3, 1, 2})).is_row_major()) {
    check.fail(name, fmt::format("must be dense in NCHW or NHWC order, but has shape {} and strides {}",
                                 to_string(tensor.shape), to_string(tensor.strides)));
  }
  return {.data = tensor.data, .dtype = dtype, .layout = Layout::nchw};
}

void* check_expanded(const ArgumentChecker& check, std::string_view name, const TensorView& tensor,
                     DType dtype, const Shape& shape) {
  void* data = check.row_major(name, tensor, dtype, {shape.batch, shape.height, shape.width, shape.hidden});
  check.aligned_on_gpu(name, tensor, kActivationAlignment);
  return data;
}

float check_eps(const ArgumentChecker& check, std::string_view name, double eps) {
  if (!(eps >= 0 && eps <= std::numeric_limits<float>::max())) {
    check.fail(name, fmt::format("must be finite and not negative, but is {}", eps));
  }
  return static_cast<float>(eps);
}

ForwardProblem check_forward(const ArgumentChecker& check, const ForwardArguments& arguments,
                             const Options& options) {
  const Parameters& parameters = arguments.parameters;
  const Shape shape = check_block_shape(check, arguments, options);
  const DType branch = arguments.branch_dtype;
  check_dtypes(check, "branch_dtype", branch, arguments.x.dtype);
  ForwardProblem problem{
      .shape = shape,
      .dtype = branch,
      .gelu = options.gelu,
      .precision = options.precision,
      .norm = options.norm,
      .norm_eps = check_eps(check, "norm_eps", options.norm_eps),
      .grn_eps = check_eps(check, "grn_eps", options.grn_eps),
      .x = check_image(check, "x", arguments.x, arguments.x.dtype, shape),
      .sample_scale = check_sample_scale(check, arguments.sample_scale, shape),
      .parameters = check_parameters<const float>(check, "parameters", parameters, parameters, shape),
      .y = check_image(check, "y", arguments.y, arguments.x.dtype, shape),
  };
  if (!arguments.saved) return problem;
  const Saved& saved = *arguments.saved;
  const Image normalized = check_image(check, "saved.normalized", saved.normalized, branch, shape);
  if (normalized.layout != Layout::nhwc)
    check.fail("saved.normalized", "must be in NHWC order, but is in NCHW order");
  problem.saves = true;
  problem.normalized = normalized.data;
  problem.rstd = check.floats("saved.rstd", saved.rstd, {shape.batch, shape.height, shape.width});
  problem.lacks_expanded = lacks_expanded(saved);
  problem.expanded = check_saved_expanded(check, saved, branch, shape);
  problem.global_norm = check_global_norm(check, saved, parameters, shape);
  return problem;
}

BackwardProblem check_backward(const ArgumentChecker& check, const BackwardArguments& arguments,
                               const Options& options) {
  const Saved& saved = arguments.saved;
  const Shape shape = check_block_shape(check, arguments, options);
  const DType branch = (lacks_expanded(saved) ? saved.normalized : saved.expanded).dtype;
  const DType residual = arguments.x.dtype;
  check_dtypes(check, lacks_expanded(saved) ? "saved.normalized" : "saved.expanded", branch, residual);
  BackwardProblem problem{
      .shape = shape,
      .dtype = branch,
      .gelu = options.gelu,
      .precision = options.precision,
      .norm = options.norm,
      .grn_eps = check_eps(check, "grn_eps", options.grn_eps),
      .grad_y = check_image(check, "grad_y", arguments.grad_y, residual, shape),
      .x = check_image(check, "x", arguments.x, residual, shape),
      .normalized = check_image(check, "saved.normalized", saved.normalized, branch, shape),
      .rstd = {.values = check.floats("saved.rstd", saved.rstd, {shape.batch, shape.height, shape.width})},
      .expanded = check_saved_expanded(check, saved, branch, shape),
      .lacks_expanded = lacks_expanded(saved),
      .global_norm = check_global_norm(check, saved, arguments.parameters, shape),
      .sample_scale = check_sample_scale(check, arguments.sample_scale, shape),
      .parameters = check_parameters<const float>(check, "parameters", arguments.parameters,
                                                  arguments.parameters, shape),
      .wanted = arguments.wanted,
      .skips_filter = is_left_empty(arguments.grad_parameters.dwconv_weight) &&
                      is_left_empty(arguments.grad_parameters.dwconv_bias),
  };
  if (problem.wants_input()) problem.grad_x = check_image(check, "grad_x", arguments.grad_x, residual, shape);
  if (problem.wants_parameters()) {
    problem.grad = check_parameters<float>(check, "grad_parameters", arguments.grad_parameters,
                                           arguments.parameters, shape, problem.skips_filter);
  }
  return problem;
}

}  // namespace nearlight::convnext
