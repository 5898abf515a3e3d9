// LayerNorm over an image's channels, for the stem and the downsampling layers. Images come as [B, C, H, W].
#include "nearlight/channel_norm.hpp"

#include <deque>

#include "call.hpp"
#include "ops/channel_norm/fold.hpp"

namespace nearlight::binding {
namespace {

/// One pass's tensors. The first one taken leads.
class NormTensors {
 public:
  explicit NormTensors(std::string_view operation) : operation_(operation) {}

  [[nodiscard]] const Array& leader() const { return arrays_.front(); }

  TensorView view(std::string_view argument, nb::handle tensor) {
    const Name name{operation_, argument};
    const Array& array = arrays_.emplace_back(plain(name, read(name, tensor)));
    if (!array.dtype.equal(python_name(array.view.dtype)))
      name.fail(PyExc_TypeError, "cannot be " + text_of(array.dtype));
    return array.view;
  }

  std::optional<TensorView> view_if_given(std::string_view argument, nb::handle tensor) {
    return tensor.is_none() ? std::nullopt : std::optional(view(argument, tensor));
  }

  TensorView image(std::string_view argument, nb::handle tensor) {
    const TensorView given = view(argument, tensor);
    return given.rank() == 4 ? given.permuted({0, 2, 3, 1}) : given;
  }

 private:
  std::string_view operation_;
  std::deque<Array> arrays_;
};

void norm_forward(nb::handle x, nb::handle weight, nb::handle bias, std::int64_t patch, float eps,
                  nb::handle y, nb::handle mean, nb::handle rstd) {
  NormTensors take("channel_norm::forward");
  const channel_norm::ForwardArguments arguments{.x = take.image("x", x),
                                                 .weight = take.view_if_given("weight", weight),
                                                 .bias = take.view_if_given("bias", bias),
                                                 .patch = patch,
                                                 .eps = eps,
                                                 .y = take.view("y", y),
                                                 .mean = take.view_if_given("mean", mean),
                                                 .rstd = take.view("rstd", rstd)};
  run(take.leader(), [&](StreamView stream) { channel_norm::forward(arguments, stream); });
}

void norm_backward(nb::handle grad_y, nb::handle saved, nb::handle mean, nb::handle rstd, nb::handle weight,
                   std::int64_t patch, nb::handle grad_x, nb::handle grad_weight, nb::handle grad_bias,
                   nb::handle grad_shift) {
  NormTensors take("channel_norm::backward");
  const channel_norm::BackwardArguments arguments{.grad_y = take.view("grad_y", grad_y),
                                                  .saved = take.view("saved", saved),
                                                  .mean = take.view_if_given("mean", mean),
                                                  .rstd = take.view("rstd", rstd),
                                                  .weight = take.view("weight", weight),
                                                  .patch = patch,
                                                  .grad_x = take.image("grad_x", grad_x),
                                                  .grad_weight = take.view("grad_weight", grad_weight),
                                                  .grad_bias = take.view("grad_bias", grad_bias),
                                                  .grad_shift = take.view_if_given("grad_shift", grad_shift)};
  run_with_workspace(
      take.leader(), [&] { return channel_norm::backward_workspace_bytes(arguments); },
      [&](const Context& context) { channel_norm::backward(arguments, context); });
}

void fold_weight(nb::handle weight, nb::handle bias, nb::handle scale, nb::handle shift, nb::handle matrix,
                 nb::handle folded_bias) {
  NormTensors take("channel_norm::fold");
  const channel_norm::FoldArguments arguments{.weight = take.view("weight", weight),
                                              .bias = take.view_if_given("bias", bias),
                                              .scale = take.view_if_given("scale", scale),
                                              .shift = take.view_if_given("shift", shift),
                                              .matrix = take.view("matrix", matrix),
                                              .folded_bias = take.view_if_given("folded_bias", folded_bias)};
  run(take.leader(), [&](StreamView stream) { channel_norm::fold(arguments, stream); });
}

}  // namespace

void bind_channel_norm(nb::module_& module) {
  const auto given = nb::arg();
  const auto any = nb::arg().none();
  module.def("channel_norm_fold", fold_weight, given, any, any, any, given, any);
  module.def("channel_norm_forward", norm_forward, given, any, any, given, given, given, any, given);
  module.def("channel_norm_backward", norm_backward, given, given, any, given, given, given, given, given,
             given, any);
}

}  // namespace nearlight::binding
