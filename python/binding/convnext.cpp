// The block's two passes, on PyTorch's tensors.
#include "convnext.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "call.hpp"
#include "core/workspace.hpp"
#include "ops/convert/convert.hpp"
#include "ops/convert/dither.hpp"
#include "ops/convnext/direct/inference.hpp"

namespace nearlight::binding {

convnext::Precision precision_named(std::string_view operation, nb::handle name) {
  if (!nb::isinstance<nb::str>(name)) {
    Name{operation, "precision"}.fail(PyExc_TypeError, "must be a str, but is " + name_of_type(name));
  }
  const auto text = nb::cast<std::string_view>(name);
  if (text == "accurate") return convnext::Precision::accurate;
  if (text == "fast") return convnext::Precision::fast;
  Name{operation, "precision"}.fail(
      PyExc_ValueError, std::string("must be 'accurate' or 'fast', but is ") + nb::repr(name).c_str());
}

namespace {

constexpr std::array kFloats{DType::f32, DType::bf16, DType::f16};

[[noreturn]] void refuse_dtype(const Name& name, std::string_view dtype) {
  name.fail(PyExc_TypeError, "must be float32, bfloat16 or float16, but is " + std::string(dtype));
}

/// Stands in float32 for parameters or gradients of 16 bits, which the library does not take.
class StandIns {
 public:
  /// Changes their views. Those lack memory until `place` has given them some.
  explicit StandIns(convnext::Parameters& all) {
    for (TensorView* each : {&all.dwconv_weight, &all.dwconv_bias, &all.norm_weight, &all.norm_bias,
                             &all.expand_weight, &all.expand_bias, &all.project_weight, &all.project_bias})
      take(*each);
    for (std::optional<TensorView>* each : {&all.grn_weight, &all.grn_bias, &all.layer_scale}) {
      if (*each) take(**each);
    }
  }

  void place(WorkspaceCarver& carver) {
    for (std::size_t i = 0; i < count_; ++i)
      views_.at(i)->data = pairs_.at(i).wide = carver.take<float>(pairs_.at(i).count);
  }

  [[nodiscard]] const convert::Pairs& pairs() const { return pairs_; }

 private:
  void take(TensorView& view) {
    if (view.dtype == DType::f32) return;
    views_.at(count_) = &view;
    pairs_.at(count_++) = {.narrow = view.data, .narrow_dtype = view.dtype, .count = view.elements()};
    view.dtype = DType::f32;
  }

  convert::Pairs pairs_{};
  std::array<TensorView*, convert::kMostPairs> views_{};
  std::size_t count_ = 0;
};

/// The fields of a `Settings`, in their order.
class Settings {
 public:
  Settings(std::string_view operation, const nb::tuple& fields) : operation_(operation), fields_(fields) {}

  [[nodiscard]] DType branch_dtype() const {
    const std::string text = text_of(fields_[0]);
    const std::string_view name = std::string_view(text).substr(text.find('.') + 1);  // after "torch."
    for (const DType each : kFloats) {
      if (name == name_of(each)) return each;
    }
    refuse_dtype({operation_, "branch_dtype"}, name);
  }

  [[nodiscard]] nb::object pixel_tokens() const { return fields_[11]; }

  [[nodiscard]] convnext::Options options(std::string variant) const {
    return {.gelu = gelu(fields_[1]),
            .grn_eps = eps("grn_eps", fields_[3]),
            .precision = precision_named(operation_, fields_[4]),
            .variant = std::move(variant),
            .norm_eps = eps("norm_eps", fields_[2]),
            .norm = norm(fields_[6]),
            .vertical = placement(integer("dilation_h", fields_[7]), integer("padding_top", fields_[9])),
            .horizontal = placement(integer("dilation_w", fields_[8]), integer("padding_left", fields_[10]))};
  }

 private:
  [[nodiscard]] convnext::Gelu gelu(nb::handle name) const {
    const auto text = nb::cast<std::string_view>(name);
    if (text == "erf") return convnext::Gelu::erf;
    if (text == "tanh") return convnext::Gelu::tanh;
    Name{operation_, "gelu"}.fail(PyExc_ValueError,
                                  std::string("must be 'erf' or 'tanh', but is ") + nb::repr(name).c_str());
  }

  [[nodiscard]] convnext::Norm norm(nb::handle name) const {
    const auto text = nb::cast<std::string_view>(name);
    if (text == "layer") return convnext::Norm::layer;
    if (text == "rms") return convnext::Norm::rms;
    if (text == "simple") return convnext::Norm::simple;
    Name{operation_, "norm"}.fail(
        PyExc_ValueError,
        std::string("must be 'layer', 'rms' or 'simple', but is ") + nb::repr(name).c_str());
  }

  [[nodiscard]] float eps(std::string_view name, nb::handle number) const {
    const auto value = static_cast<float>(nb::cast<double>(number));
    if (value == 0) Name{operation_, name}.fail(PyExc_ValueError, "must be positive, but is 0 in float32");
    return value;
  }

  [[nodiscard]] int integer(std::string_view name, nb::handle number) const {
    int value = 0;
    if (!nb::try_cast(number, value))
      Name{operation_, name}.fail(PyExc_ValueError, "must be a 32-bit integer, but is " + text_of(number));
    return value;
  }

  static convnext::FilterPlacement placement(int dilation, int zeros) {
    constexpr int kCentred = -1;
    return {.dilation = dilation, .padding = zeros == kCentred ? std::nullopt : std::optional(zeros)};
  }

  std::string_view operation_;
  const nb::tuple& fields_;
};

/// One pass's tensors, which the caller keeps alive. The first one taken leads.
class Pass {
 public:
  /// Python has made the images dense, and allocated the results. What else is `given` may need a copy.
  enum class Origin : std::uint8_t { prepared, given };

  /// `axes` are those of x, y and their gradients: "bchw", or a sequence's "bcw" or "bwc".
  explicit Pass(std::string_view operation, std::string_view axes = "bchw")
      : operation_(operation), axes_(axes) {}

  [[nodiscard]] const Array& leader() const { return leader_; }

  [[nodiscard]] std::string variant(std::string on_gpu) const {
    return leader_.view.device.is_cuda() ? std::move(on_gpu) : "";
  }

  TensorView view(std::string_view argument, nb::handle tensor, Origin origin = Origin::prepared) {
    const Name name{operation_, argument};
    Array array = origin == Origin::given ? read(name, tensor) : read_memory(name, tensor);
    if (!array.is_plain || (origin == Origin::given && !array.view.is_row_major())) {
      array = plain(name, read(name, tensor.attr("contiguous")()));
      copies_.push_back(array.native);
    }
    if (std::ranges::count(kFloats, array.view.dtype) == 0) refuse_dtype(name, text_of(array.dtype));
    if (leader_.kind == nullptr) leader_ = array;
    return std::move(array.view);
  }

  /// A sequence becomes an image one pixel high.
  TensorView image(std::string_view argument, nb::handle tensor) {
    const bool leads = leader_.kind == nullptr;
    TensorView given = view(argument, tensor);
    if (axes_.size() == 3 && given.rank() == 3)
      given = one_row_high(axes_ == "bcw" ? given : given.permuted({0, 2, 1}));
    if (leads) leader_.view = given;
    return given;
  }

  std::optional<TensorView> view_if_given(std::string_view argument, nb::handle tensor, Origin origin) {
    return tensor.is_none() ? std::nullopt : std::optional(view(argument, tensor, origin));
  }

  std::optional<TensorView> pixel_tokens(nb::handle tensor) {
    if (tensor.is_none()) return std::nullopt;
    const Name name{operation_, "pixel_tokens"};
    const Array array = plain(name, read(name, tensor));
    copies_.push_back(array.native);
    return array.view;
  }

  convnext::Parameters parameters(const nb::tuple& all, Origin origin) {
    // Models keep vectors and matrices with extra axes of size 1, which the library does not want.
    const auto squeezed = [&](std::string_view argument, std::size_t index) {
      TensorView given = view(argument, all[index], origin);
      const auto* const end = std::remove(given.shape.data(), given.shape.data() + given.rank(), 1);
      if (end != given.shape.end()) given = reshaped(given, Dims(std::span(given.shape.begin(), end)));
      return given;
    };
    const auto if_given = [&](std::string_view argument, std::size_t index) {
      return all[index].is_none() ? std::nullopt : std::optional(squeezed(argument, index));
    };
    const bool lacks_filter = all[0].is_none() && all[1].is_none();  // only gradients may
    const TensorView filter = lacks_filter ? TensorView{} : view("dwconv_weight", all[0], origin);
    return {axes_.size() == 3 && filter.rank() == 3 ? one_row_high(filter) : filter,
            lacks_filter ? TensorView{} : squeezed("dwconv_bias", 1),
            squeezed("norm_weight", 2),
            squeezed("norm_bias", 3),
            squeezed("expand_weight", 4),
            squeezed("expand_bias", 5),
            if_given("grn_weight", 6),
            if_given("grn_bias", 7),
            squeezed("project_weight", 8),
            squeezed("project_bias", 9),
            if_given("layer_scale", 10)};
  }

  /// Python keeps Z as [B, H · W, K].
  convnext::Saved saved(const nb::tuple& all, Origin origin) {
    convnext::Saved views{view("normalized", all[0]), view("rstd", all[1], origin),
                          view_if_given("expanded", all[2], origin).value_or(TensorView{}),
                          view_if_given("global_norm", all[3], origin)};
    const Dims& image = leader_.view.shape;
    const Dims z = views.expanded.shape;
    if (image.size() == 4 && z.size() == 3 && z[1] == image[2] * image[3])
      views.expanded = reshaped(views.expanded, {z[0], image[2], image[3], z[2]});
    return views;
  }

  /// `bytes_of` checks the arguments, so nothing is converted that has a wrong device or size.
  template <class BytesOf, class Work>
  void run(convnext::Parameters& parameters, convnext::Parameters& gradients, const BytesOf& bytes_of,
           const Work& work) const {
    StandIns read(parameters);
    StandIns written(gradients);
    const auto place_stand_ins = [&](void* memory) {
      WorkspaceCarver carver(memory);
      read.place(carver);
      written.place(carver);
      return carver.used_bytes();
    };
    run_with_workspace(
        leader_, [&] { return bytes_of() + place_stand_ins(nullptr); },
        [&](const Context& all) {
          const std::size_t used = place_stand_ins(all.workspace);
          convert::run(read.pairs(), convert::Way::widen, leader_.view.device, all.stream);
          work(
              Context{all.stream, static_cast<std::byte*>(all.workspace) + used, all.workspace_bytes - used});
          convert::run(written.pairs(), convert::Way::narrow, leader_.view.device, all.stream);
        });
  }

 private:
  static TensorView reshaped(const TensorView& dense, const Dims& shape) {
    return TensorView::row_major(dense.data, dense.dtype, dense.device, shape);
  }

  static TensorView one_row_high(const TensorView& row) {
    return {row.data,
            row.dtype,
            row.device,
            {row.shape[0], row.shape[1], 1, row.shape[2]},
            {row.strides[0], row.strides[1], 0, row.strides[2]}};
  }

  std::string_view operation_;
  std::string_view axes_;
  Array leader_;
  std::vector<nb::object> copies_;
};

constexpr Pass::Origin kGiven = Pass::Origin::given;
constexpr Pass::Origin kPrepared = Pass::Origin::prepared;

void block_forward(nb::handle x, nb::handle parameters, nb::handle sample_scale, nb::handle y,
                   const nb::list& saved, std::string_view axes, const nb::tuple& fields,
                   std::string variant) {
  constexpr std::string_view kOperation = "convnext::forward";
  Pass pass(kOperation, axes);
  const Settings settings(kOperation, fields);
  convnext::ForwardArguments arguments{
      .x = pass.image("x", x),
      .parameters = pass.parameters(nb::tuple(parameters), kGiven),
      .sample_scale = pass.view_if_given("sample_scale", sample_scale, kGiven),
      .branch_dtype = settings.branch_dtype(),
      .y = pass.image("y", y),
      .saved =
          saved.empty() ? std::nullopt : std::optional(pass.saved(nb::tuple(nb::handle(saved)), kPrepared)),
      .pixel_tokens = pass.pixel_tokens(settings.pixel_tokens())};
  const convnext::Options options = settings.options(pass.variant(std::move(variant)));
  if (const auto direct = convnext::direct::Inference::of(arguments, options)) {
    run_with_workspace(
        pass.leader(), [&] { return direct->workspace_bytes(); },
        [&](const Context& context) { direct->run(context); });
    return;
  }
  convnext::Parameters no_gradients;
  pass.run(
      arguments.parameters, no_gradients,
      [&] { return convnext::forward_workspace_bytes(arguments, options); },
      [&](const Context& context) { convnext::forward(arguments, context, options); });
}

/// Either `grad_x` or `gradients` may be None, where it is not wanted.
void block_backward(nb::handle grad_y, nb::handle x, nb::handle parameters, nb::handle sample_scale,
                    nb::handle saved, nb::handle grad_x, nb::handle gradients, std::string_view axes,
                    const nb::tuple& fields, std::string variant) {
  using convnext::Gradients;
  constexpr std::string_view kOperation = "convnext::backward";
  Pass pass(kOperation, axes);
  const Settings settings(kOperation, fields);
  Gradients wanted = grad_x.is_none() ? Gradients::parameters : Gradients::all;
  if (gradients.is_none()) wanted = Gradients::input;
  convnext::BackwardArguments arguments{
      .grad_y = pass.image("grad_y", grad_y),
      .x = pass.image("x", x),
      .parameters = pass.parameters(nb::tuple(parameters), kGiven),
      .saved = pass.saved(nb::tuple(saved), kGiven),
      .sample_scale = pass.view_if_given("sample_scale", sample_scale, kGiven),
      .grad_x = wanted == Gradients::parameters ? TensorView{} : pass.image("grad_x", grad_x),
      .grad_parameters = wanted == Gradients::input ? convnext::Parameters{}
                                                    : pass.parameters(nb::tuple(gradients), kPrepared),
      .wanted = wanted,
      .pixel_tokens = pass.pixel_tokens(settings.pixel_tokens())};
  const convnext::Options options = settings.options(pass.variant(std::move(variant)));
  pass.run(
      arguments.parameters, arguments.grad_parameters,
      [&] { return convnext::backward_workspace_bytes(arguments, options); },
      [&](const Context& context) { convnext::backward(arguments, context, options); });
}

/// `total` is a new, row-major matrix.
void dither_in_place(nb::handle total, nb::handle weight, int dropped_bits) {
  constexpr std::string_view kOperation = "dither";
  constexpr int kMostBits = 22;
  constexpr std::int64_t kMostExtent = 1 << 20;
  Pass pass(kOperation);
  const TensorView sum = pass.view("total", total);
  const TensorView base = pass.view("weight", weight, kGiven);
  if (sum.rank() != 2 || std::ranges::max(sum.shape) > kMostExtent || sum.dtype != DType::f32 ||
      !sum.is_row_major())
    Name{kOperation, "total"}.fail(PyExc_ValueError, "must be a layer's matrix in float32, row-major");
  if (base.shape != sum.shape || base.dtype != sum.dtype || base.device != sum.device)
    Name{kOperation, "weight"}.fail(PyExc_ValueError, "must have the shape, dtype and device of total");
  if (dropped_bits < 1 || dropped_bits > kMostBits)
    Name{kOperation, "dropped_bits"}.fail(PyExc_ValueError, "must be from 1 to " + std::to_string(kMostBits));
  const convert::Dither job{.total = static_cast<float*>(sum.data),
                            .weight = static_cast<const float*>(base.data),
                            .rows = static_cast<int>(sum.shape[0]),
                            .columns = static_cast<int>(sum.shape[1]),
                            .dropped_bits = dropped_bits};
  run(pass.leader(), [&](StreamView stream) { convert::run(job, sum.device, stream); });
}

}  // namespace

void bind_convnext(nb::module_& module) {
  const auto given = nb::arg();
  const auto any = nb::arg().none();
  module.def("convnext_forward", block_forward, given, given, any, given, given, given, given, given);
  module.def("convnext_backward", block_backward, given, given, given, any, given, any, any, given, given,
             given);
  module.def("dither_in_place", dither_in_place);
  module.def("convnext_needs_expanded", [](int gpu, bool is_bfloat16, int channels, int hidden, bool is_erf,
                                           std::string variant) {
    return convnext::needs_expanded(
        Device::cuda(gpu), is_bfloat16 ? DType::bf16 : DType::f16, channels, hidden,
        {.gelu = is_erf ? convnext::Gelu::erf : convnext::Gelu::tanh, .variant = std::move(variant)});
  });
  module.def("convnext_variants", [](const Array& x, std::string_view branch_dtype) {
    return convnext::variants(x.view.device, parse_dtype(branch_dtype));
  });
}

}  // namespace nearlight::binding
