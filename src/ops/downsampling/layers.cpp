#include "ops/downsampling/layers.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "core/workspace.hpp"
#include "nearlight/channel_norm.hpp"
#include "nearlight/runtime.hpp"
#include "ops/channel_norm/float_dtype.hpp"
#include "ops/downsampling/steps.hpp"

namespace nearlight::downsampling {
namespace {

using cuda::Depth;
using cuda::LibraryProduct;

constexpr std::size_t kRowAlignment = 16;
constexpr std::int64_t kMostExtent = 1 << 30;

TensorView in_nhwc_order(const TensorView& image) { return image.permuted({0, 2, 3, 1}); }

/// What both passes have: the checked parameters and saved tensors, and the sizes that follow from them.
struct Layer {
  ArgumentChecker check;
  bool is_stem;
  DType dtype;  // of the products
  Patch patch{};
  int outputs = 0;
  int count = 0;  // of patches
  Strided weight{};
  Strided bias{};
  Strided scale{};
  Strided shift{};
  bool weight_is_matrix = false;

  /// `result` is y or its gradient.
  Layer(std::string_view operation, std::string_view name, const TensorView& result, const Parameters& given,
        const Saved& saved)
      : check(operation, name, result, Pointers::required),
        is_stem(saved.convolved.has_value()),
        dtype(channel_norm::check_float_dtype(check, "patches", saved.patches)) {
    check.rank("conv_weight", given.conv_weight, 4, "[K, C, p, p]");
    check.rank(name, result, 4, "[B, K, H, W]");
    const std::int64_t k = given.conv_weight.shape[0];
    const std::int64_t c = given.conv_weight.shape[1];
    const std::int64_t p = given.conv_weight.shape[2];
    const std::int64_t patches = result.shape[0] * result.shape[2] * result.shape[3];
    if (k * c * p == 0 || std::max({k, c * p * p, patches}) > kMostExtent) {
      check.fail(
          "conv_weight",
          fmt::format("must have 1 to {} rows, entries in each and places in the image, but has shape {}",
                      kMostExtent, to_string(given.conv_weight.shape)));
    }
    patch = {SmallDivisor::of(p), SmallDivisor::of(c)};
    outputs = static_cast<int>(k);
    count = static_cast<int>(patches);
    weight = strided("conv_weight", given.conv_weight, {k, c, p, p});
    bias = vector("conv_bias", given.conv_bias, k);
    scale = vector("norm_weight", given.norm_weight, is_stem ? k : c);
    shift = vector("norm_bias", given.norm_bias, is_stem ? k : c);
    weight_is_matrix = is_operand(weight) && in_nhwc_order(given.conv_weight).is_row_major();
    rows(name, in_nhwc_order(result), is_stem ? result.dtype : dtype,
         {result.shape[0], result.shape[2], result.shape[3], k});
    rows("patches", saved.patches, dtype, {count, patch.depth()});
    if (saved.convolved) rows("convolved", *saved.convolved, dtype, {count, k});
  }

  [[nodiscard]] Strided strided(std::string_view name, const TensorView& tensor, const Dims& shape) const {
    check.strided(name, tensor, channel_norm::check_float_dtype(check, name, tensor), shape);
    Strided taken{tensor.data, tensor.dtype};
    std::ranges::copy(tensor.strides, taken.strides);
    return taken;
  }

  [[nodiscard]] Strided vector(std::string_view name, const std::optional<TensorView>& tensor,
                               std::int64_t size) const {
    if (!tensor) return {};
    return {check.row_major(name, *tensor, channel_norm::check_float_dtype(check, name, *tensor), {size}),
            tensor->dtype};
  }

  void rows(std::string_view name, const TensorView& tensor, DType of_dtype, const Dims& shape) const {
    check.row_major(name, tensor, of_dtype, shape);
    check.aligned_on_gpu(name, tensor, kRowAlignment);
  }

  /// The image whose patches give `result`.
  [[nodiscard]] Strided image(std::string_view name, const TensorView& tensor,
                              const TensorView& result) const {
    check.rank(name, tensor, 4, "[B, C, H, W]");
    const std::int64_t p = patch.side.value;
    const auto extent = [&](std::size_t axis) { return (result.shape[axis] * p) + (tensor.shape[axis] % p); };
    if (result.shape[2] * result.shape[3] == 0) check.fail(name, "must be at least as large as the filter");
    return strided(name, tensor, {result.shape[0], patch.channels.value, extent(2), extent(3)});
  }

  [[nodiscard]] bool is_operand(const Strided& tensor) const {
    return tensor.data == nullptr ||
           (tensor.dtype == dtype && reinterpret_cast<std::uintptr_t>(tensor.data) % kRowAlignment == 0);
  }

  [[nodiscard]] TensorView view(void* data, const Dims& shape) const {
    return TensorView::row_major(data, dtype, check.device(), shape);
  }

  /// Room for a matrix of the products' dtype.
  [[nodiscard]] Strided take(WorkspaceCarver& carver, std::int64_t rows, std::int64_t columns) const {
    return {carver.take_bytes(static_cast<std::size_t>(rows * columns) * size_of(dtype)), dtype};
  }

  /// The weight as a matrix, with nothing folded in yet.
  [[nodiscard]] Fold plain_fold(WorkspaceCarver& carver) const {
    return {
        patch, outputs, weight, bias, {}, {}, take(carver, outputs, patch.depth()), take(carver, 1, outputs)};
  }

  [[nodiscard]] std::size_t library_bytes() const {
    return check.device().is_cuda() ? cuda::kLibraryWorkspaceBytes : 0;
  }

  /// The context's workspace is the library's.
  template <class Step>
  void run(const Step& step, [[maybe_unused]] const Context& context) const {
    if (!check.device().is_cuda()) return cpu::run(step);
#if NEARLIGHT_HAS_CUDA
    gpu::run(step, {context.stream, context.workspace, library_bytes()});
#endif
  }

  void multiply(const LibraryProduct& product, const Context& context) const {
    if (count > 0) return run(product, context);
    if (product.rows > 0)
      fill_bytes(product.result, check.device(), 0, sizeof(float) * product.rows * product.columns,
                 context.stream);
  }

  void copy_patches(const Strided& image, const TensorView& result, void* matrix, bool writes_image,
                    const Context& context) const {
    run(PatchCopy{patch,
                  count,
                  SmallDivisor::of(result.shape[2]),
                  SmallDivisor::of(result.shape[3]),
                  image,
                  {matrix, dtype},
                  writes_image},
        context);
  }
};

class ForwardPass {
 public:
  ForwardPass(const ForwardArguments& arguments, WorkspaceCarver& carver)
      : a_(arguments),
        layer_("downsampling::forward", "y", a_.y, a_.parameters, a_.saved),
        x_(layer_.image("x", a_.x, a_.y)),
        folds_(!layer_.weight_is_matrix || !layer_.is_operand(layer_.bias) || (a_.trains && !layer_.is_stem)),
        fold_(folds_ ? layer_.plain_fold(carver) : Fold{}) {
    if (layer_.is_stem) return;
    fold_.scale = layer_.scale;
    fold_.shift = layer_.shift;
  }

  [[nodiscard]] std::size_t shared_bytes() const { return layer_.library_bytes(); }

  void run(const Context& context) const {
    const Saved& saved = a_.saved;
    const Parameters& given = a_.parameters;
    if (saved.convolved) {
      layer_.copy_patches(x_, a_.y, saved.patches.data, false, context);
      convolve(saved.convolved->data, context);
      const TensorView y = in_nhwc_order(a_.y);
      const TensorView rows = TensorView::row_major(y.data, y.dtype, y.device, saved.convolved->shape);
      channel_norm::forward({layer_.view(saved.convolved->data, y.shape), given.norm_weight, given.norm_bias,
                             1, a_.eps, rows, saved.mean, saved.rstd},
                            context.stream);
      return;
    }
    channel_norm::forward({in_nhwc_order(a_.x), folds_ ? std::nullopt : std::optional(given.norm_weight),
                           folds_ ? std::nullopt : given.norm_bias, layer_.patch.side.value, a_.eps,
                           saved.patches, std::nullopt, saved.rstd},
                          context.stream);
    convolve(a_.y.data, context);
  }

 private:
  void convolve(void* result, const Context& context) const {
    if (folds_) layer_.run(fold_, context);
    layer_.multiply({Depth::along_rows, layer_.count, layer_.outputs, layer_.patch.depth(), layer_.dtype,
                     a_.saved.patches.data, (folds_ ? fold_.matrix : layer_.weight).data, layer_.dtype,
                     result, (folds_ ? fold_.folded_bias : layer_.bias).data},
                    context);
  }

  const ForwardArguments& a_;
  Layer layer_;
  Strided x_;
  bool folds_;
  Fold fold_;
};

class BackwardPass {
 public:
  BackwardPass(const BackwardArguments& arguments, WorkspaceCarver& carver)
      : a_(arguments), layer_("downsampling::backward", "grad_y", a_.grad_y, a_.parameters, a_.saved) {
    const int depth = layer_.patch.depth();
    const Dims& grid = a_.grad_y.shape;
    unfold_ = {.patch = layer_.patch, .outputs = layer_.outputs};
    if (a_.grad_conv_bias)
      unfold_.grad_bias = layer_.check.floats("grad_conv_bias", *a_.grad_conv_bias, {layer_.outputs});
    if (a_.grad_conv_weight) {
      if (!a_.grad_conv_bias) layer_.check.fail("grad_conv_bias", "must be given with grad_conv_weight");
      unfold_.grad_weight =
          layer_.strided("grad_conv_weight", *a_.grad_conv_weight, a_.parameters.conv_weight.shape);
      unfold_.sums = sums_ = carver.take<float>(std::int64_t{layer_.outputs} * depth);
    }
    if (a_.grad_x) {
      grad_x_ = layer_.image("grad_x", *a_.grad_x, a_.grad_y);
      const TensorView dense = in_nhwc_order(*a_.grad_x);
      layer_.rows("grad_x", dense, dense.dtype, dense.shape);
    }
    if (a_.grad_x || !layer_.is_stem) {
      if (!layer_.weight_is_matrix) fold_ = layer_.plain_fold(carver);
      grad_patches_ = layer_.take(carver, layer_.count, depth).data;
    }
    norm_ = {.mean = a_.saved.mean,
             .rstd = a_.saved.rstd,
             .weight = a_.parameters.norm_weight,
             .grad_weight = a_.grad_norm_weight,
             .grad_bias = a_.grad_norm_bias};
    if (a_.saved.convolved) {
      norm_.grad_y =
          TensorView::row_major(a_.grad_y.data, a_.grad_y.dtype, a_.grad_y.device, a_.saved.convolved->shape);
      norm_.saved = *a_.saved.convolved;
      norm_.grad_x = layer_.view(layer_.take(carver, layer_.count, layer_.outputs).data,
                                 {grid[0], grid[2], grid[3], grid[1]});
      norm_.grad_shift = a_.grad_conv_bias;
      return;
    }
    const std::int64_t p = layer_.patch.side.value;
    norm_.grad_y = layer_.view(grad_patches_, a_.saved.patches.shape);
    norm_.saved = a_.saved.patches;
    norm_.patch = p;
    // The norm's kernel writes dx even where only its sums are wanted.
    norm_.grad_x = a_.grad_x ? in_nhwc_order(*a_.grad_x)
                             : layer_.view(layer_.take(carver, layer_.count, depth).data,
                                           {grid[0], grid[2] * p, grid[3] * p, layer_.patch.channels.value});
    unfold_.scale = layer_.scale;
    unfold_.shift = layer_.shift;
    unfold_.bias_parts = bias_parts(carver);
  }

  [[nodiscard]] std::size_t shared_bytes() const {
    return std::max(layer_.library_bytes(), channel_norm::backward_workspace_bytes(norm_));
  }

  void run(const Context& context) const {
    if (!layer_.is_stem) {
      if (a_.grad_conv_bias) layer_.run(unfold_.bias_parts, context);
      through_convolution(a_.grad_y.data, context);
      channel_norm::backward(norm_, context);
      return;
    }
    channel_norm::backward(norm_, context);
    through_convolution(norm_.grad_x.data, context);
    if (!a_.grad_x) return;
    if (const std::int64_t size = a_.grad_x->elements(); size != a_.saved.patches.elements())
      fill_bytes(grad_x_.data, layer_.check.device(), 0, size * size_of(grad_x_.dtype), context.stream);
    layer_.copy_patches(grad_x_, a_.grad_y, grad_patches_, true, context);
  }

 private:
  [[nodiscard]] ColumnParts bias_parts(WorkspaceCarver& carver) const {
    constexpr int kFewestRows = 128;
    constexpr int kMostBlocks = 1024;
    const int most = ceil_div(kMostBlocks, ceil_div(layer_.outputs, ColumnParts::kColumns));
    const int count = std::clamp(layer_.count / kFewestRows, 1, most);
    return {{a_.grad_y.data, layer_.dtype},
            layer_.count,
            layer_.outputs,
            carver.take<float>(std::int64_t{count} * layer_.outputs),
            count};
  }

  void through_convolution(const void* grad, const Context& context) const {
    const int depth = layer_.patch.depth();
    if (a_.grad_conv_weight) {
      layer_.multiply({Depth::down_columns, layer_.outputs, depth, layer_.count, layer_.dtype, grad,
                       a_.saved.patches.data, DType::f32, sums_},
                      context);
    }
    if (layer_.is_stem ? a_.grad_conv_weight : a_.grad_conv_bias) layer_.run(unfold_, context);
    if (layer_.is_stem && !a_.grad_x) return;
    if (!layer_.weight_is_matrix) layer_.run(fold_, context);
    layer_.multiply(
        {Depth::along_then_down, layer_.count, depth, layer_.outputs, layer_.dtype, grad,
         (layer_.weight_is_matrix ? layer_.weight : fold_.matrix).data, layer_.dtype, grad_patches_},
        context);
  }

  const BackwardArguments& a_;
  Layer layer_;
  channel_norm::BackwardArguments norm_{};
  Fold fold_{};
  Unfold unfold_{};
  Strided grad_x_{};
  float* sums_ = nullptr;
  void* grad_patches_ = nullptr;
};

// A pass's own parts come first. The products and the norm take turns in the rest.
template <class Pass, class Arguments>
std::size_t bytes_of(const Arguments& arguments) {
  WorkspaceCarver counter;
  const Pass pass(arguments, counter);
  return counter.used_bytes() + pass.shared_bytes();
}

template <class Pass, class Arguments>
void run_pass(const Arguments& arguments, const Context& context) {
  WorkspaceCarver carver(context.workspace);
  const Pass pass(arguments, carver);
  const DeviceScope scope(arguments.saved.patches.device);
  pass.run({context.stream, static_cast<std::byte*>(context.workspace) + carver.used_bytes(),
            context.workspace_bytes - carver.used_bytes()});
}

}  // namespace

std::size_t workspace_bytes(const ForwardArguments& arguments) { return bytes_of<ForwardPass>(arguments); }
void run(const ForwardArguments& arguments, const Context& context) {
  run_pass<ForwardPass>(arguments, context);
}

std::size_t workspace_bytes(const BackwardArguments& arguments) { return bytes_of<BackwardPass>(arguments); }
void run(const BackwardArguments& arguments, const Context& context) {
  run_pass<BackwardPass>(arguments, context);
}

}  // namespace nearlight::downsampling
