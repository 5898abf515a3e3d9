#include "ops/convnext/validate.hpp"

#include <fmt/format.h>

#include <limits>
#include <string>

namespace nearlight::convnext {
namespace {

// Leaves room to round a token count up to a tile.
constexpr std::int64_t kMostTokens = std::numeric_limits<int>::max() - (1 << 20);
constexpr std::int64_t kMostChannels = 1 << 15;
constexpr std::int64_t kChannelMultiple = 8;

int check_width(const ArgumentChecker& check, std::string_view name, std::string_view what,
                std::int64_t count) {
  if (count == 0 || count % kChannelMultiple != 0 || count > kMostChannels) {
    check.fail(name, fmt::format("must have a positive multiple of {} {}, at most {}, but has {}",
                                 kChannelMultiple, what, kMostChannels, count));
  }
  return static_cast<int>(count);
}

template <class Float>
ParameterPointers<Float> check_parameters(const ArgumentChecker& check, std::string_view group,
                                          const Parameters& given, const Shape& shape) {
  const auto floats = [&](std::string_view name, const TensorView& tensor, const Dims& dims) {
    fmt::memory_buffer full_name;
    fmt::format_to(std::back_inserter(full_name), "{}.{}", group, name);
    return check.floats({full_name.data(), full_name.size()}, tensor, dims);
  };
  const int c = shape.channels;
  const int k = shape.hidden;
  return {.dwconv_weight = floats("dwconv_weight", given.dwconv_weight, {c, 1, kFilterSize, kFilterSize}),
          .dwconv_bias = floats("dwconv_bias", given.dwconv_bias, {c}),
          .norm_weight = floats("norm_weight", given.norm_weight, {c}),
          .norm_bias = floats("norm_bias", given.norm_bias, {c}),
          .expand_weight = floats("expand_weight", given.expand_weight, {k, c}),
          .expand_bias = floats("expand_bias", given.expand_bias, {k}),
          .grn_weight = floats("grn_weight", given.grn_weight, {k}),
          .grn_bias = floats("grn_bias", given.grn_bias, {k}),
          .project_weight = floats("project_weight", given.project_weight, {c, k}),
          .project_bias = floats("project_bias", given.project_bias, {c})};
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

BackwardProblem check_backward(const ArgumentChecker& check, const BackwardArguments& arguments,
                               const Options& options) {
  const Saved& saved = arguments.saved;
  const Shape shape =
      check_shape(check, "x", arguments.x, "parameters.expand_weight", arguments.parameters.expand_weight);
  const DType branch = saved.expanded.dtype;
  const DType residual = arguments.x.dtype;
  check_dtypes(check, "saved.expanded", branch, residual);
  return {
      .shape = shape,
      .dtype = branch,
      .gelu = options.gelu,
      .grn_eps = check_eps(check, "grn_eps", options.grn_eps),
      .grad_y = check_image(check, "grad_y", arguments.grad_y, residual, shape),
      .x = check_image(check, "x", arguments.x, residual, shape),
      .normalized = check_image(check, "saved.normalized", saved.normalized, branch, shape),
      .rstd = {.values = check.floats("saved.rstd", saved.rstd, {shape.batch, shape.height, shape.width})},
      .expanded = check_expanded(check, "saved.expanded", saved.expanded, branch, shape),
      .global_norm = check.floats("saved.global_norm", saved.global_norm, {shape.batch, shape.hidden}),
      .sample_scale = {.values = arguments.sample_scale
                                     ? check.floats("sample_scale", *arguments.sample_scale, {shape.batch})
                                     : nullptr},
      .parameters = check_parameters<const float>(check, "parameters", arguments.parameters, shape),
      .grad_x = check_image(check, "grad_x", arguments.grad_x, residual, shape),
      .grad = check_parameters<float>(check, "grad_parameters", arguments.grad_parameters, shape),
  };
}

}  // namespace nearlight::convnext
