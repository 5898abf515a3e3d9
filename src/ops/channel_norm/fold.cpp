#include "ops/channel_norm/fold.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "core/argument_checker.hpp"
#include "core/half.hpp"
#include "nearlight/runtime.hpp"
#include "ops/channel_norm/float_dtype.hpp"

namespace nearlight::channel_norm {
namespace {

struct HostNumbers {
  static float load(const Strided& from, std::int64_t at) {
    if (from.dtype == DType::f32) return static_cast<const float*>(from.data)[at];
    const std::uint16_t bits = static_cast<const std::uint16_t*>(from.data)[at];
    return from.dtype == DType::bf16 ? widen_bfloat16(bits) : widen_float16(bits);
  }

  static void store(const Strided& to, std::int64_t at, float value) {
    if (to.dtype == DType::f32) {
      static_cast<float*>(to.data)[at] = value;
    } else {
      static_cast<std::uint16_t*>(to.data)[at] =
          to.dtype == DType::bf16 ? narrow_to_bfloat16(value) : narrow_to_float16(value);
    }
  }
};

Fold checked_fold(const FoldArguments& a) {
  constexpr std::int64_t kMostExtent = 1 << 30;
  const ArgumentChecker check("channel_norm::fold", "weight", a.weight, Pointers::required);
  check.rank("weight", a.weight, 4, "[K, C, p, p]");
  const std::int64_t k = a.weight.shape[0];
  const std::int64_t c = a.weight.shape[1];
  const std::int64_t p = a.weight.shape[2];
  if (a.weight.elements() == 0 || std::max(k, a.weight.elements() / k) > kMostExtent) {
    check.fail("weight", fmt::format("must have 1 to {} rows and entries in each, but has shape {}",
                                     kMostExtent, to_string(a.weight.shape)));
  }
  const auto take = [&](std::string_view name, const TensorView& tensor, const Dims& shape) {
    check.strided(name, tensor, check_float_dtype(check, name, tensor), shape);
    Strided taken{tensor.data, tensor.dtype};
    std::ranges::copy(tensor.strides, taken.strides);
    return taken;
  };
  const auto vector = [&](std::string_view name, const std::optional<TensorView>& tensor, std::int64_t size) {
    return tensor ? take(name, *tensor, {size}) : Strided{};
  };
  return {.outputs = static_cast<int>(k),
          .channels = static_cast<int>(c),
          .patch = static_cast<int>(p),
          .weight = take("weight", a.weight, {k, c, p, p}),
          .bias = vector("bias", a.bias, k),
          .scale = vector("scale", a.scale, c),
          .shift = vector("shift", a.shift, c),
          .matrix = take("matrix", a.matrix, {k, p * p * c}),
          .folded_bias = vector("folded_bias", a.folded_bias, k)};
}

}  // namespace

void fold(const FoldArguments& arguments, [[maybe_unused]] StreamView stream) {
  const Fold problem = checked_fold(arguments);
  const DeviceScope scope(arguments.weight.device);
#if NEARLIGHT_HAS_CUDA
  if (arguments.weight.device.is_cuda()) return gpu::run(problem, stream);
#endif
  for (int row = 0; row < problem.outputs; ++row)
    problem.write_bias<HostNumbers>(row, problem.write_row<HostNumbers>(row, 0, 1));
}

}  // namespace nearlight::channel_norm
