#include "nearlight/sol.hpp"

#include "c_api/call.hpp"

namespace nearlight::c_api {
namespace {

constexpr std::string_view kOperation = "convnextv2_backward";

sol::ConvNextV2Inputs read_inputs(const Call& call, const DLTensor* given, double drop_path_prob,
                                  double eps) {
  call.required("inputs", given);
  return {.grad_output = call.view("grad_output", &given[0]),
          .residual = call.view("residual", &given[1]),
          .x_dwconv = call.view("x_dwconv", &given[2]),
          .x_nhwc = call.view("x_nhwc", &given[3]),
          .mean = call.view("mean", &given[4]),
          .var = call.view("var", &given[5]),
          .x_normalized = call.view("x_normalized", &given[6]),
          .x_ln = call.view("x_ln", &given[7]),
          .x_expanded = call.view("x_expanded", &given[8]),
          .x_gelu = call.view("x_gelu", &given[9]),
          .global_features = call.view("global_features", &given[10]),
          .gf_mean = call.view("gf_mean", &given[11]),
          .norm_features = call.view("norm_features", &given[12]),
          .x_grn_scaled = call.view("x_grn_scaled", &given[13]),
          .x_grn = call.view("x_grn", &given[14]),
          .dwconv_weight = call.view("dwconv_weight", &given[15]),
          .layernorm_weight = call.view("layernorm_weight", &given[16]),
          .pwconv1_weight = call.view("pwconv1_weight", &given[17]),
          .grn_weight = call.view("grn_weight", &given[18]),
          .pwconv2_weight = call.view("pwconv2_weight", &given[19]),
          .drop_mask = call.view("drop_mask", &given[20]),
          .drop_path_prob = drop_path_prob,
          .eps = eps};
}

sol::ConvNextV2Gradients read_gradients(const Call& call, const DLTensor* given) {
  call.required("gradients", given);
  return {.grad_x = call.view("grad_x", &given[0]),
          .grad_dwconv_weight = call.view("grad_dwconv_weight", &given[1]),
          .grad_dwconv_bias = call.view("grad_dwconv_bias", &given[2]),
          .grad_layernorm_weight = call.view("grad_layernorm_weight", &given[3]),
          .grad_layernorm_bias = call.view("grad_layernorm_bias", &given[4]),
          .grad_pwconv1_weight = call.view("grad_pwconv1_weight", &given[5]),
          .grad_pwconv1_bias = call.view("grad_pwconv1_bias", &given[6]),
          .grad_grn_weight = call.view("grad_grn_weight", &given[7]),
          .grad_grn_bias = call.view("grad_grn_bias", &given[8]),
          .grad_pwconv2_weight = call.view("grad_pwconv2_weight", &given[9]),
          .grad_pwconv2_bias = call.view("grad_pwconv2_bias", &given[10])};
}

sol::Options read_options(const Call& call) {
  return {.precision = call.precision(), .variant = call.variant()};
}

}  // namespace

extern "C" nearlight_status nearlight_sol_convnextv2_backward_workspace_bytes(
    const DLTensor* inputs, double drop_path_prob, double eps, const DLTensor* gradients,
    const nearlight_options* options, size_t* bytes) {
  return guarded([&] {
    const Call call(kOperation, options);
    const sol::ConvNextV2Inputs views = read_inputs(call, inputs, drop_path_prob, eps);
    call.required("bytes", bytes) =
        sol::convnextv2_backward_workspace_bytes(views, read_gradients(call, gradients), read_options(call));
  });
}

extern "C" nearlight_status nearlight_sol_convnextv2_backward(const DLTensor* inputs, double drop_path_prob,
                                                              double eps, const DLTensor* gradients,
                                                              const nearlight_options* options,
                                                              const nearlight_context* context) {
  return guarded([&] {
    const Call call(kOperation, options);
    const sol::ConvNextV2Inputs views = read_inputs(call, inputs, drop_path_prob, eps);
    sol::convnextv2_backward(views, read_gradients(call, gradients), call.context(context),
                             read_options(call));
  });
}

}  // namespace nearlight::c_api
