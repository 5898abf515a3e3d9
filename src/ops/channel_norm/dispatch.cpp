// Checks the arguments of the two passes, and hands them to a back end.
#include <fmt/format.h>

#include <cmath>
#include <utility>
#include <vector>

#include "core/argument_checker.hpp"
#include "nearlight/channel_norm.hpp"
#include "nearlight/runtime.hpp"
#include "ops/channel_norm/float_dtype.hpp"
#include "ops/channel_norm/problem.hpp"

namespace nearlight::channel_norm {
namespace {

constexpr std::int64_t kMostChannels = 1 << 15;
constexpr std::int64_t kMostPixels = (std::int64_t{1} << 31U) - (1 << 24);  // so that a last step fits too
constexpr std::size_t kRowAlignment = 16;

enum class Use : std::uint8_t { read, written };

/// One call's tensors, whose shapes all follow from the image's.
class Tensors {
 public:
  Tensors(std::string_view operation, std::string_view name, const TensorView& image, std::int64_t patch,
          Pointers pointers)
      : check_(operation, name, image, pointers) {
    check_.rank(name, image, 4, "[B, H, W, C]");
    check_.addressable(name, image, image.dtype, image.shape);
    const std::int64_t height = image.shape[1];
    const std::int64_t width = image.shape[2];
    const std::int64_t channels = image.shape[3];
    if (channels % kChannelMultiple != 0 || channels == 0 || channels > kMostChannels) {
      check_.fail(name, fmt::format("must have a multiple of 8 from 8 to {} channels, but has {}",
                                    kMostChannels, channels));
    }
    if (patch < 1 || patch > std::min(height, width)) {
      check_.fail("patch", fmt::format("must be from 1 to the image's shorter side, {}, but is {}",
                                       std::min(height, width), patch));
    }
    const std::int64_t pixels = image.elements() / channels;
    if (std::max({pixels, height, width}) > kMostPixels) {
      check_.fail(name, fmt::format("must have at most {} pixels, but has shape {}", kMostPixels,
                                    to_string(image.shape)));
    }
    image_ = {.pixels = static_cast<std::uint32_t>(pixels),
              .channels = static_cast<int>(channels),
              .height = SmallDivisor::of(height),
              .width = SmallDivisor::of(width),
              .patch = SmallDivisor::of(patch),
              .patch_rows = static_cast<std::uint32_t>(height / patch),
              .patch_columns = static_cast<std::uint32_t>(width / patch)};
    patches_ = image.shape[0] * (height / patch) * (width / patch);
    area_ = patch * patch;
  }

  [[nodiscard]] const ArgumentChecker& check() const { return check_; }
  [[nodiscard]] const Image& image() const { return image_; }

  Rows pixels(std::string_view name, const TensorView& tensor, Use use) {
    return rows(name, tensor, tensor.shape, use);
  }

  Rows patches(std::string_view name, const TensorView& tensor, Use use) {
    return rows(name, tensor, {patches_, area_ * image_.channels}, use);
  }

  float* per_channel(std::string_view name, const TensorView* tensor, Use use) {
    return floats(name, tensor, image_.channels, use);
  }

  Rows affine(std::string_view name, const TensorView* tensor) {
    if (tensor == nullptr) return {};
    const DType dtype = check_float_dtype(check_, name, *tensor);
    return {take(name, *tensor, dtype, {image_.channels}, Use::read), dtype};
  }

  float* per_token(std::string_view name, const TensorView* tensor, Use use) {
    return floats(name, tensor, patches_ * area_, use);
  }

 private:
  Rows rows(std::string_view name, const TensorView& tensor, const Dims& shape, Use use) {
    void* data = take(name, tensor, check_float_dtype(check_, name, tensor), shape, use);
    check_.aligned_on_gpu(name, tensor, kRowAlignment);
    return {data, tensor.dtype};
  }

  float* floats(std::string_view name, const TensorView* tensor, std::int64_t count, Use use) {
    return tensor == nullptr ? nullptr : static_cast<float*>(take(name, *tensor, DType::f32, {count}, use));
  }

  /// Results come last, so each meets every other tensor here.
  void* take(std::string_view name, const TensorView& tensor, DType dtype, const Dims& shape, Use use) {
    void* data = check_.row_major(name, tensor, dtype, shape);
    if (use == Use::written) {
      for (const auto& [other_name, other] : taken_) check_.apart(name, tensor, other_name, *other);
    }
    taken_.emplace_back(name, &tensor);
    return data;
  }

  ArgumentChecker check_;
  Image image_;
  std::int64_t patches_ = 0;
  std::int64_t area_ = 0;
  std::vector<std::pair<std::string_view, const TensorView*>> taken_;
};

const TensorView* if_given(const std::optional<TensorView>& tensor) { return tensor ? &*tensor : nullptr; }

Plan plan_for(const Image& image, Device device) {
  return Plan::of(image, device.is_cuda() ? properties_of(device).multiprocessors * Plan::kResidentBlocks
                                          : Plan::kCpuWorkers);
}

template <class Problem>
void run(Device device, const Problem& problem, const Plan& plan, [[maybe_unused]] StreamView stream) {
  const DeviceScope scope(device);
  if (!device.is_cuda()) return cpu::run(problem, plan);
#if NEARLIGHT_HAS_CUDA
  gpu::run(problem, plan, stream);
#endif
}

struct CheckedBackward {
  Tensors tensors;
  Backward problem;
  Plan plan;

  CheckedBackward(const BackwardArguments& a, Pointers pointers)
      : tensors("channel_norm::backward", "grad_x", a.grad_x, a.patch, pointers),
        problem{.image = tensors.image(),
                .grad_y = tensors.patches("grad_y", a.grad_y, Use::read),
                .saved = tensors.patches("saved", a.saved, Use::read),
                .mean = tensors.per_token("mean", if_given(a.mean), Use::read),
                .rstd = tensors.per_token("rstd", &a.rstd, Use::read),
                .weight = tensors.affine("weight", &a.weight),
                .grad_x = tensors.pixels("grad_x", a.grad_x, Use::written),
                .sums = {tensors.per_channel("grad_weight", &a.grad_weight, Use::written),
                         tensors.per_channel("grad_bias", &a.grad_bias, Use::written),
                         tensors.per_channel("grad_shift", if_given(a.grad_shift), Use::written)}},
        plan(plan_for(problem.image, a.grad_x.device)) {}

  [[nodiscard]] std::size_t workspace_bytes() const {
    return sizeof(float) * kSums * static_cast<std::size_t>(plan.workers) *
           static_cast<std::size_t>(problem.image.channels);
  }
};

}  // namespace

void forward(const ForwardArguments& arguments, StreamView stream) {
  const ForwardArguments& a = arguments;
  Tensors tensors("channel_norm::forward", "x", a.x, a.patch, Pointers::required);
  if (!std::isnormal(a.eps) || a.eps < 0)
    tensors.check().fail("eps", fmt::format("must be positive, finite and not subnormal, but is {}", a.eps));
  const Forward problem{.image = tensors.image(),
                        .x = tensors.pixels("x", a.x, Use::read),
                        .weight = tensors.affine("weight", if_given(a.weight)),
                        .bias = tensors.affine("bias", if_given(a.bias)),
                        .eps = a.eps,
                        .y = tensors.patches("y", a.y, Use::written),
                        .mean = tensors.per_token("mean", if_given(a.mean), Use::written),
                        .rstd = tensors.per_token("rstd", &a.rstd, Use::written)};
  run(a.x.device, problem, plan_for(problem.image, a.x.device), stream);
}

std::size_t backward_workspace_bytes(const BackwardArguments& arguments) {
  return CheckedBackward(arguments, Pointers::ignored).workspace_bytes();
}

void backward(const BackwardArguments& arguments, const Context& context) {
  CheckedBackward checked(arguments, Pointers::required);
  checked.tensors.check().workspace(context, checked.workspace_bytes());
  checked.problem.partial_sums = static_cast<float*>(context.workspace);
  run(arguments.grad_x.device, checked.problem, checked.plan, context.stream);
}

}  // namespace nearlight::channel_norm
