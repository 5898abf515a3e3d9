#include "nearlight/convnext.hpp"

#include "c_api/call.hpp"

namespace nearlight::c_api {
namespace {

constexpr std::string_view kOperation = "convnext::backward";

convnext::Parameters read_parameters(const Call& call, std::string_view group,
                                     const nearlight_convnext_parameters& given) {
  return {.dwconv_weight = call.view("dwconv_weight", given.dwconv_weight, group),
          .dwconv_bias = call.view("dwconv_bias", given.dwconv_bias, group),
          .norm_weight = call.view("norm_weight", given.norm_weight, group),
          .norm_bias = call.view("norm_bias", given.norm_bias, group),
          .expand_weight = call.view("expand_weight", given.expand_weight, group),
          .expand_bias = call.view("expand_bias", given.expand_bias, group),
          .grn_weight = call.view("grn_weight", given.grn_weight, group),
          .grn_bias = call.view("grn_bias", given.grn_bias, group),
          .project_weight = call.view("project_weight", given.project_weight, group),
          .project_bias = call.view("project_bias", given.project_bias, group)};
}

convnext::BackwardArguments read_arguments(const Call& call,
                                           const nearlight_convnext_backward_arguments& given) {
  return {.grad_y = call.view("grad_y", given.grad_y),
          .x = call.view("x", given.x),
          .parameters = read_parameters(call, "parameters.", given.parameters),
          .saved = {.normalized = call.view("saved.normalized", given.saved.normalized),
                    .rstd = call.view("saved.rstd", given.saved.rstd),
                    .expanded = call.view("saved.expanded", given.saved.expanded),
                    .global_norm = call.view("saved.global_norm", given.saved.global_norm)},
          .sample_scale = given.sample_scale == nullptr
                              ? std::nullopt
                              : std::optional(call.view("sample_scale", given.sample_scale)),
          .grad_x = call.view("grad_x", given.grad_x),
          .grad_parameters = read_parameters(call, "grad_parameters.", given.grad_parameters)};
}

convnext::Options read_options(const Call& call, const nearlight_convnext_backward_arguments& given) {
  if (given.gelu != NEARLIGHT_GELU_ERF && given.gelu != NEARLIGHT_GELU_TANH) {
    call.fail("gelu",
              "must be NEARLIGHT_GELU_ERF or NEARLIGHT_GELU_TANH, but is " + std::to_string(given.gelu));
  }
  convnext::Options options{
      .gelu = given.gelu == NEARLIGHT_GELU_ERF ? convnext::Gelu::erf : convnext::Gelu::tanh,
      .precision = call.precision(),
      .variant = call.variant()};
  if (given.grn_eps != 0) options.grn_eps = given.grn_eps;
  return options;
}

}  // namespace

extern "C" nearlight_status nearlight_convnext_backward_workspace_bytes(
    const nearlight_convnext_backward_arguments* arguments, const nearlight_options* options, size_t* bytes) {
  return guarded([&] {
    const Call call(kOperation, options);
    const auto given = call.read_sized("arguments", arguments);
    call.required("bytes", bytes) =
        convnext::backward_workspace_bytes(read_arguments(call, given), read_options(call, given));
  });
}

extern "C" nearlight_status nearlight_convnext_backward(
    const nearlight_convnext_backward_arguments* arguments, const nearlight_options* options,
    const nearlight_context* context) {
  return guarded([&] {
    const Call call(kOperation, options);
    const auto given = call.read_sized("arguments", arguments);
    convnext::backward(read_arguments(call, given), call.context(context), read_options(call, given));
  });
}

}  // namespace nearlight::c_api
