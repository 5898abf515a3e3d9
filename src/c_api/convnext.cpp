#include "nearlight/convnext.hpp"

#include "c_api/call.hpp"
#include "nearlight/dlpack.hpp"

namespace nearlight::c_api {
namespace {

constexpr std::string_view kForward = "convnext::forward";
constexpr std::string_view kBackward = "convnext::backward";

std::optional<TensorView> optional_view(const Call& call, std::string_view name, const DLTensor* tensor,
                                        std::string_view group = {}) {
  return tensor == nullptr ? std::nullopt : std::optional(call.view(name, tensor, group));
}

convnext::Parameters read_parameters(const Call& call, std::string_view group,
                                     const nearlight_convnext_parameters& given, const DLTensor* layer_scale,
                                     bool may_lack_filter = false) {
  const bool lacks_filter = may_lack_filter && given.dwconv_weight == nullptr && given.dwconv_bias == nullptr;
  return {
      .dwconv_weight = lacks_filter ? TensorView{} : call.view("dwconv_weight", given.dwconv_weight, group),
      .dwconv_bias = lacks_filter ? TensorView{} : call.view("dwconv_bias", given.dwconv_bias, group),
      .norm_weight = call.view("norm_weight", given.norm_weight, group),
      .norm_bias = call.view("norm_bias", given.norm_bias, group),
      .expand_weight = call.view("expand_weight", given.expand_weight, group),
      .expand_bias = call.view("expand_bias", given.expand_bias, group),
      .grn_weight = optional_view(call, "grn_weight", given.grn_weight, group),
      .grn_bias = optional_view(call, "grn_bias", given.grn_bias, group),
      .project_weight = call.view("project_weight", given.project_weight, group),
      .project_bias = call.view("project_bias", given.project_bias, group),
      .layer_scale = optional_view(call, "layer_scale", layer_scale, group)};
}

convnext::Saved read_saved(const Call& call, const nearlight_convnext_saved& given) {
  return {.normalized = call.view("saved.normalized", given.normalized),
          .rstd = call.view("saved.rstd", given.rstd),
          .expanded = optional_view(call, "saved.expanded", given.expanded).value_or(TensorView{}),
          .global_norm = optional_view(call, "saved.global_norm", given.global_norm)};
}

DType read_branch_dtype(const Call& call, DLDataType given) {
  if (given.code == 0 && given.bits == 0 && given.lanes == 0) return DType::f32;
  try {
    return detail::dtype_from(given);
  } catch (const InvalidArgument& error) {
    call.fail("branch_dtype", std::string("cannot be read: ") + error.what());
  }
}

convnext::ForwardArguments read_arguments(const Call& call,
                                          const nearlight_convnext_forward_arguments& given) {
  const auto& [normalized, rstd, expanded, global_norm] = given.saved;
  const bool saves =
      normalized != nullptr || rstd != nullptr || expanded != nullptr || global_norm != nullptr;
  return {.x = call.view("x", given.x),
          .parameters = read_parameters(call, "parameters.", given.parameters, given.layer_scale),
          .sample_scale = optional_view(call, "sample_scale", given.sample_scale),
          .branch_dtype = read_branch_dtype(call, given.branch_dtype),
          .y = call.view("y", given.y),
          .saved = saves ? std::optional(read_saved(call, given.saved)) : std::nullopt,
          .pixel_tokens = optional_view(call, "pixel_tokens", given.pixel_tokens)};
}

convnext::BackwardArguments read_arguments(const Call& call,
                                           const nearlight_convnext_backward_arguments& given) {
  using convnext::Gradients;
  if (given.wanted < NEARLIGHT_GRADIENTS_ALL || given.wanted > NEARLIGHT_GRADIENTS_PARAMETERS)
    call.fail("wanted", "must be a NEARLIGHT_GRADIENTS_ value, but is " + std::to_string(given.wanted));
  const auto wanted = static_cast<Gradients>(given.wanted);
  return {.grad_y = call.view("grad_y", given.grad_y),
          .x = call.view("x", given.x),
          .parameters = read_parameters(call, "parameters.", given.parameters, given.layer_scale),
          .saved = read_saved(call, given.saved),
          .sample_scale = optional_view(call, "sample_scale", given.sample_scale),
          .grad_x = wanted == Gradients::parameters ? TensorView{} : call.view("grad_x", given.grad_x),
          .grad_parameters = wanted == Gradients::input
                                 ? convnext::Parameters{}
                                 : read_parameters(call, "grad_parameters.", given.grad_parameters,
                                                   given.grad_layer_scale, true),
          .wanted = wanted,
          .pixel_tokens = optional_view(call, "pixel_tokens", given.pixel_tokens)};
}

convnext::FilterPlacement read_placement(const Call& call, std::string_view name,
                                         const nearlight_filter_placement& given) {
  if (given.has_padding == 0 && given.padding != 0)
    call.fail(name, "has a padding, but its has_padding is 0");
  return {.dilation = given.dilation == 0 ? 1 : given.dilation,
          .padding = given.has_padding == 0 ? std::nullopt : std::optional(given.padding)};
}

template <class Arguments>
convnext::Options read_options(const Call& call, const Arguments& given) {
  if (given.gelu != NEARLIGHT_GELU_ERF && given.gelu != NEARLIGHT_GELU_TANH) {
    call.fail("gelu",
              "must be NEARLIGHT_GELU_ERF or NEARLIGHT_GELU_TANH, but is " + std::to_string(given.gelu));
  }
  if (given.norm < NEARLIGHT_NORM_LAYER || given.norm > NEARLIGHT_NORM_SIMPLE)
    call.fail("norm", "must be a NEARLIGHT_NORM_ value, but is " + std::to_string(given.norm));
  convnext::Options options{
      .gelu = given.gelu == NEARLIGHT_GELU_ERF ? convnext::Gelu::erf : convnext::Gelu::tanh,
      .precision = call.precision(),
      .variant = call.variant(),
      .norm = static_cast<convnext::Norm>(given.norm),
      .vertical = read_placement(call, "vertical", given.vertical),
      .horizontal = read_placement(call, "horizontal", given.horizontal)};
  if (given.grn_eps != 0) options.grn_eps = given.grn_eps;
  if constexpr (requires { given.norm_eps; }) {
    if (given.norm_eps != 0) options.norm_eps = given.norm_eps;
  }
  return options;
}

}  // namespace

extern "C" nearlight_status nearlight_convnext_forward_workspace_bytes(
    const nearlight_convnext_forward_arguments* arguments, const nearlight_options* options, size_t* bytes) {
  return guarded([&] {
    const Call call(kForward, options);
    const auto given = call.read_sized("arguments", arguments);
    call.required("bytes", bytes) =
        convnext::forward_workspace_bytes(read_arguments(call, given), read_options(call, given));
  });
}

extern "C" nearlight_status nearlight_convnext_forward(const nearlight_convnext_forward_arguments* arguments,
                                                       const nearlight_options* options,
                                                       const nearlight_context* context) {
  return guarded([&] {
    const Call call(kForward, options);
    const auto given = call.read_sized("arguments", arguments);
    convnext::forward(read_arguments(call, given), call.context(context), read_options(call, given));
  });
}

extern "C" nearlight_status nearlight_convnext_backward_workspace_bytes(
    const nearlight_convnext_backward_arguments* arguments, const nearlight_options* options, size_t* bytes) {
  return guarded([&] {
    const Call call(kBackward, options);
    const auto given = call.read_sized("arguments", arguments);
    call.required("bytes", bytes) =
        convnext::backward_workspace_bytes(read_arguments(call, given), read_options(call, given));
  });
}

extern "C" nearlight_status nearlight_convnext_backward(
    const nearlight_convnext_backward_arguments* arguments, const nearlight_options* options,
    const nearlight_context* context) {
  return guarded([&] {
    const Call call(kBackward, options);
    const auto given = call.read_sized("arguments", arguments);
    convnext::backward(read_arguments(call, given), call.context(context), read_options(call, given));
  });
}

}  // namespace nearlight::c_api
