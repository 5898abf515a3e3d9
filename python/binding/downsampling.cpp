// The two passes of the stem and the downsampling layers, on PyTorch's tensors.
#include "ops/downsampling/layers.hpp"

#include <vector>

#include "call.hpp"

namespace nearlight::binding {
namespace {

/// One pass's tensors, which the caller keeps alive. The first one taken leads.
class LayerTensors {
 public:
  explicit LayerTensors(std::string_view operation) : operation_(operation) {}

  /// For what Python has just allocated.
  TensorView prepared(std::string_view argument, nb::handle tensor) {
    const Name name{operation_, argument};
    return view_of(name, read_memory(name, tensor));
  }

  /// It may be copied. Only images and the weight keep their strides.
  TensorView given(std::string_view argument, nb::handle tensor) {
    const Name name{operation_, argument};
    Array array = read(name, tensor);
    if (array.view.rank() < 4 && !array.view.is_row_major()) array = read(name, tensor.attr("contiguous")());
    array = plain(name, std::move(array));
    kept_.push_back(array.native);
    return view_of(name, std::move(array));
  }

  std::optional<TensorView> if_prepared(std::string_view argument, nb::handle tensor) {
    return tensor.is_none() ? std::nullopt : std::optional(prepared(argument, tensor));
  }

  std::optional<TensorView> if_given(std::string_view argument, nb::handle tensor) {
    return tensor.is_none() ? std::nullopt : std::optional(given(argument, tensor));
  }

  downsampling::Parameters parameters(const nb::tuple& all) {
    return {given("conv_weight", all[0]), if_given("conv_bias", all[1]), given("norm_weight", all[2]),
            if_given("norm_bias", all[3])};
  }

  downsampling::Saved saved(const nb::tuple& all) {
    return {given("patches", all[0]), given("rstd", all[1]), if_given("convolved", all[2]),
            if_given("mean", all[3])};
  }

  template <class Arguments>
  void run(const Arguments& arguments) const {
    run_with_workspace(
        leader_, [&] { return downsampling::workspace_bytes(arguments); },
        [&](const Context& context) { downsampling::run(arguments, context); });
  }

 private:
  TensorView view_of(const Name& name, Array array) {
    if (!array.dtype.equal(python_name(array.view.dtype)))
      name.fail(PyExc_TypeError, "cannot be " + text_of(array.dtype));
    if (leader_.kind == nullptr) leader_ = array;
    return std::move(array.view);
  }

  std::string_view operation_;
  Array leader_;
  std::vector<nb::object> kept_;
};

void layer_forward(nb::handle x, const nb::tuple& parameters, float eps, bool trains, nb::handle y,
                   const nb::tuple& saved) {
  LayerTensors take("downsampling::forward");
  take.run(downsampling::ForwardArguments{take.given("x", x), take.parameters(parameters), eps, trains,
                                          take.prepared("y", y), take.saved(saved)});
}

void layer_backward(nb::handle grad_y, const nb::tuple& parameters, const nb::tuple& saved,
                    const nb::list& gradients) {
  LayerTensors take("downsampling::backward");
  take.run(downsampling::BackwardArguments{
      take.given("grad_y", grad_y), take.parameters(parameters), take.saved(saved),
      take.if_prepared("grad_x", gradients[0]), take.if_prepared("grad_conv_weight", gradients[1]),
      take.if_prepared("grad_conv_bias", gradients[2]), take.prepared("grad_norm_weight", gradients[3]),
      take.prepared("grad_norm_bias", gradients[4])});
}

}  // namespace

void bind_downsampling(nb::module_& module) {
  module.def("downsampling_forward", layer_forward);
  module.def("downsampling_backward", layer_backward);
}

}  // namespace nearlight::binding
