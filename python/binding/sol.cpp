// SOL-ExecBench's entry, on PyTorch's tensors.
#include "nearlight/sol.hpp"

#include <deque>

#include "call.hpp"
#include "convnext.hpp"
#include "nearlight/permute.hpp"

namespace nearlight::binding {
namespace {

/// The tensors of SOL-ExecBench's entry, each copied if the library cannot read it as it is.
class SolInputs {
 public:
  static constexpr std::string_view kOperation = "convnextv2_backward";

  explicit SolInputs(const nb::tuple& tensors) : tensors_(tensors) {}

  [[nodiscard]] const Array& leader() const { return arrays_.front(); }

  /// The next tensor, with any strides.
  TensorView any(std::string_view argument) {
    const Name name{kOperation, argument};
    const nb::object tensor = tensors_[taken_++];
    if (!nb::isinstance(tensor, tensor_type_))
      name.fail(PyExc_TypeError, "must be a torch.Tensor, but is " + name_of_type(tensor));
    const Array& array = arrays_.emplace_back(plain(name, read(name, tensor)));
    if (array.view.dtype != DType::f32)
      name.fail(PyExc_TypeError, "must be float32, but is " + text_of(array.dtype));
    require_alike(name, array, "grad_output", leader());
    return array.view;
  }

  TensorView row_major(std::string_view argument, std::uintptr_t gpu_alignment = 1) {
    return dense(any(argument), gpu_alignment);
  }

  /// Dense and aligned, with its axes in their own order or in `other`.
  TensorView image(std::string_view argument, const Dims& other) {
    const TensorView given = any(argument);
    if (given.rank() != 4 || given.is_row_major()) return dense(given, kAlignment);
    const TensorView turned = given.permuted(other);
    if (!turned.is_row_major() && turned.strides[3] != 1) return dense(given, kAlignment);
    Dims back = other;
    for (std::size_t axis = 0; axis < 4; ++axis)
      back[static_cast<std::size_t>(other[axis])] = static_cast<std::int64_t>(axis);
    return dense(turned, kAlignment).permuted(back);
  }

  /// Said to be row-major, though only the first run along the last axis is, since no more is read.
  TensorView first_row(std::string_view argument) {
    const TensorView given = any(argument);
    TensorView row = given;
    for (std::size_t axis = 0; axis + 1 < row.rank(); ++axis)
      row.shape[axis] = std::min<std::int64_t>(row.shape[axis], 1);
    return TensorView::row_major(dense(row, 1).data, given.dtype, given.device, given.shape);
  }

  static constexpr std::uintptr_t kAlignment = 16;

 private:
  TensorView dense(const TensorView& given, std::uintptr_t gpu_alignment) {
    if (given.is_row_major() &&
        (!given.device.is_cuda() || reinterpret_cast<std::uintptr_t>(given.data) % gpu_alignment == 0))
      return TensorView::row_major(given.data, given.dtype, given.device, given.shape);
    const Array& copy = arrays_.emplace_back(leader().empty(given.shape));
    run(leader(), [&](StreamView stream) { strided_copy(copy.view, given, stream); });
    return TensorView::row_major(copy.view.data, given.dtype, given.device, given.shape);
  }

  const nb::tuple& tensors_;
  nb::object tensor_type_ = nb::module_::import_("torch").attr("Tensor");
  std::size_t taken_ = 0;
  std::deque<Array> arrays_;
};

nb::list sol_backward(const nb::tuple& tensors, double drop_path_prob, double eps, nb::handle precision) {
  const sol::Options options{.precision = precision_named(SolInputs::kOperation, precision)};
  const Dims nhwc{0, 2, 3, 1};
  SolInputs take(tensors);
  const sol::ConvNextV2Inputs inputs{take.image("grad_output", nhwc),
                                     take.image("residual", nhwc),
                                     take.any("x_dwconv"),
                                     take.any("x_nhwc"),
                                     take.any("mean"),
                                     take.row_major("var"),
                                     take.image("x_normalized", {0, 3, 1, 2}),
                                     take.any("x_ln"),
                                     take.row_major("x_expanded", SolInputs::kAlignment),
                                     take.first_row("x_gelu"),
                                     take.row_major("global_features"),
                                     take.any("gf_mean"),
                                     take.any("norm_features"),
                                     take.first_row("x_grn_scaled"),
                                     take.first_row("x_grn"),
                                     take.row_major("dwconv_weight"),
                                     take.row_major("layernorm_weight"),
                                     take.row_major("pwconv1_weight"),
                                     take.row_major("grn_weight"),
                                     take.row_major("pwconv2_weight"),
                                     take.row_major("drop_mask"),
                                     drop_path_prob,
                                     eps};

  nb::list results;
  const auto keep = [&](const Array& made) {
    results.append(made.native);
    return TensorView::row_major(made.view.data, DType::f32, made.view.device, made.view.shape);
  };
  const auto made = [&](const Dims& shape) { return keep(take.leader().empty(shape)); };
  const TensorView& x = inputs.residual;
  const nb::object grad_x =
      take.leader().native.attr("new_empty_strided")(tuple_of(x.shape), tuple_of(x.strides));
  // The library refuses wrong ranks before it looks at the gradients.
  const std::int64_t c = x.rank() == 4 ? x.shape[1] : 0;
  const std::int64_t k = inputs.pwconv1_weight.rank() == 2 ? inputs.pwconv1_weight.shape[0] : 0;
  const sol::ConvNextV2Gradients gradients{
      {keep(read({SolInputs::kOperation, "grad_x"}, grad_x)).data, DType::f32, x.device, x.shape, x.strides},
      made({c, 1, 7, 7}),
      made({c}),
      made({c}),
      made({c}),
      made({k, c}),
      made({k}),
      made({1, 1, 1, k}),
      made({1, 1, 1, k}),
      made({c, k}),
      made({c})};
  run_with_workspace(
      take.leader(), [&] { return sol::convnextv2_backward_workspace_bytes(inputs, gradients, options); },
      [&](const Context& context) { sol::convnextv2_backward(inputs, gradients, context, options); });
  return results;
}

}  // namespace

void bind_sol(nb::module_& module) {
  module.def("convnextv2_backward", sol_backward, nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
}

}  // namespace nearlight::binding
