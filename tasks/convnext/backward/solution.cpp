// Nearlight's solution: the library's entry for this problem, on either device.
#include "kit/entry.hpp"
#include "nearlight/sol.hpp"

namespace {

using nearlight::kit::TensorList;
namespace sol = nearlight::sol;

// Both structs list their members in the order of task.toml, and braces evaluate from left to right.
sol::ConvNextV2Inputs read_inputs(TensorList list) {
  const auto next = [&] { return list.next(); };
  return {next(),
          next(),
          next(),
          next(),
          next(),
          next(),
          next(),
          next(),
          next(),
          next(),
          next(),
          next(),
          next(),
          next(),
          next(),
          next(),
          next(),
          next(),
          next(),
          next(),
          next(),
          list.next_scalar(),
          list.next_scalar()};
}

sol::ConvNextV2Gradients read_gradients(TensorList list) {
  const auto next = [&] { return list.next(); };
  return {next(), next(), next(), next(), next(), next(), next(), next(), next(), next(), next()};
}

sol::Options options_for(const nearlight_task_context* context) {
  using nearlight::convnext::Precision;
  return {.precision = nearlight_task_is_fast(context) != 0 ? Precision::fast : Precision::accurate};
}

}  // namespace

int nearlight_task_run(const DLTensor* inputs, size_t input_count, const DLTensor* outputs,
                       size_t output_count, const nearlight_task_context* context) {
  return nearlight::kit::status_of(*context, [&] {
    sol::convnextv2_backward(read_inputs({inputs, input_count}), read_gradients({outputs, output_count}),
                             {.stream = {context->stream},
                              .workspace = context->workspace,
                              .workspace_bytes = context->workspace_bytes},
                             options_for(context));
  });
}

int nearlight_task_workspace(const DLTensor* inputs, size_t input_count, const DLTensor* outputs,
                             size_t output_count, const nearlight_task_context* context, size_t* bytes) {
  return nearlight::kit::status_of(*context, [&] {
    *bytes = sol::convnextv2_backward_workspace_bytes(
        read_inputs({inputs, input_count}), read_gradients({outputs, output_count}), options_for(context));
  });
}
