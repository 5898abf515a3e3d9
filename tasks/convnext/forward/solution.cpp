// Nearlight's solution: the library's forward pass, saving nothing.
#include "convnext/model_solution.hpp"

namespace {

using nearlight::kit::TensorList;
using nearlight::tasks::convnext::Staging;
namespace library = nearlight::convnext;

library::ForwardArguments read_arguments(Staging& staging, TensorList inputs, TensorList outputs) {
  return read_forward(staging, inputs, outputs);
}

}  // namespace

int nearlight_task_run(const DLTensor* inputs, size_t input_count, const DLTensor* outputs,
                       size_t output_count, const nearlight_task_context* context) {
  return nearlight::kit::status_of(*context, [&] {
    Staging staging(*context);
    const auto arguments = read_arguments(staging, {inputs, input_count}, {outputs, output_count});
    library::forward(arguments, staging.rest());
    staging.finish();
  });
}

int nearlight_task_workspace(const DLTensor* inputs, size_t input_count, const DLTensor* outputs,
                             size_t output_count, const nearlight_task_context* context, size_t* bytes) {
  return nearlight::kit::status_of(*context, [&] {
    Staging staging;
    const auto arguments = read_arguments(staging, {inputs, input_count}, {outputs, output_count});
    *bytes = staging.bytes() + library::forward_workspace_bytes(arguments);
  });
}
