// Nearlight's solution: the library's two passes, with what the first saves for the second in the workspace.
#include "convnext/model_solution.hpp"

namespace {

using nearlight::Dims;
using nearlight::DType;
using nearlight::TensorView;
using nearlight::kit::TensorList;
using nearlight::tasks::convnext::read_parameters;
using nearlight::tasks::convnext::Staging;
namespace library = nearlight::convnext;

library::Saved place_saved(Staging& staging, const library::ForwardArguments& forward) {
  const TensorView& x = forward.x;
  if (x.rank() != 4) throw nearlight::InvalidArgument("x must have four axes");
  const std::int64_t b = x.shape[0];
  const std::int64_t h = x.shape[2];
  const std::int64_t w = x.shape[3];
  const std::int64_t k = forward.parameters.expand_bias.elements();
  const auto place = [&](DType dtype, const Dims& shape) {
    return staging.place(TensorView::row_major(nullptr, dtype, x.device, shape));
  };
  const bool needs_expanded = library::needs_expanded(x.device, forward.branch_dtype,
                                                      static_cast<int>(x.shape[1]), static_cast<int>(k));
  return {.normalized = place(forward.branch_dtype, {b, h, w, x.shape[1]}).permuted({0, 3, 1, 2}),
          .rstd = place(DType::f32, {b, h, w}),
          .expanded = needs_expanded ? place(forward.branch_dtype, {b, h, w, k}) : TensorView{},
          .global_norm = place(DType::f32, {b, k})};
}

struct Passes {
  library::ForwardArguments forward;
  library::BackwardArguments backward;
};

Passes read_passes(Staging& staging, TensorList inputs, TensorList outputs) {
  library::ForwardArguments forward = read_forward(staging, inputs, outputs);
  const library::Saved saved = place_saved(staging, forward);
  forward.saved = saved;
  return {.forward = forward,
          .backward = {.grad_y = staging.input(inputs.next()),
                       .x = forward.x,
                       .parameters = forward.parameters,
                       .saved = saved,
                       .grad_x = staging.output(outputs.next()),
                       .grad_parameters = read_parameters(outputs)}};
}

}  // namespace

int nearlight_task_run(const DLTensor* inputs, size_t input_count, const DLTensor* outputs,
                       size_t output_count, const nearlight_task_context* context) {
  return nearlight::kit::status_of(*context, [&] {
    Staging staging(*context);
    const Passes passes = read_passes(staging, {inputs, input_count}, {outputs, output_count});
    library::forward(passes.forward, staging.rest());
    library::backward(passes.backward, staging.rest());
    staging.finish();
  });
}

int nearlight_task_workspace(const DLTensor* inputs, size_t input_count, const DLTensor* outputs,
                             size_t output_count, const nearlight_task_context* context, size_t* bytes) {
  return nearlight::kit::status_of(*context, [&] {
    Staging staging;
    const Passes passes = read_passes(staging, {inputs, input_count}, {outputs, output_count});
    *bytes = staging.bytes() + std::max(library::forward_workspace_bytes(passes.forward),
                                        library::backward_workspace_bytes(passes.backward));
  });
}
