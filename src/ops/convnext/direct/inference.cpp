#include "ops/convnext/direct/inference.hpp"

#include <fmt/format.h>

#include "core/explanation.hpp"
#include "core/workspace.hpp"
#include "cuda/library_product.hpp"
#include "nearlight/runtime.hpp"
#include "ops/convnext/direct/steps.hpp"
#include "ops/convnext/rounding.hpp"
#include "ops/convnext/validate.hpp"

namespace nearlight::convnext::direct {
namespace {

constexpr std::string_view kOperation = "convnext::forward";

// Folding moves each weight six times more, and the fused kernels then move each token less. Small products
// are bound by latency, so there the fewer steps win.
bool pays(const ForwardProblem& problem) {
  const Shape& shape = problem.shape;
  if (problem.dtype == DType::f32) {
    // Narrow weights are folded in no time. On more tokens, split operands beat plain float32.
    constexpr int kWidestFolded = 512;
    constexpr int kFewestSplitTokens = 512;
    constexpr int kMostFastTokensPerChannel = 3;
    return shape.channels > kWidestFolded &&
           shape.tokens() < (problem.precision == Precision::fast ? kMostFastTokensPerChannel * shape.channels
                                                                  : kFewestSplitTokens);
  }
  constexpr int kMostTokensPerChannel = 6;
  constexpr std::int64_t kMostMultiplications = 300'000'000;
  return shape.tokens() <= kMostTokensPerChannel * shape.channels ||
         shape.tokens() <= kMostMultiplications / shape.channels / shape.hidden;
}

Call lay_out(Call call, WorkspaceCarver& carver) {
  const Shape& shape = call.problem.shape;
  const std::int64_t tokens = shape.tokens();
  const auto bytes_of = [&](int columns) {
    return static_cast<std::size_t>(tokens * columns) * size_of(call.problem.dtype);
  };
  call.filtered = carver.take<float>(tokens * shape.channels);
  call.normalized = carver.take_bytes(bytes_of(shape.channels));
  call.activated = carver.take_bytes(bytes_of(shape.hidden));
  call.global_norm = carver.take<float>(std::int64_t{shape.batch} * shape.hidden);
  call.library = carver.take_bytes(cuda::kLibraryWorkspaceBytes);
  return call;
}

#if NEARLIGHT_HAS_CUDA
void run_steps(const Call& call, StreamView stream) {
  const ForwardProblem& problem = call.problem;
  const ParameterPointers<const void>& given = call.parameters;
  const int c = problem.shape.channels;
  const int k = problem.shape.hidden;
  const auto multiply = [&](const void* input, int inputs, const void* weight, const void* bias, void* result,
                            int outputs, const void* addend) {
    cuda::run({cuda::Depth::along_rows, problem.shape.tokens(), outputs, inputs, problem.dtype, input, weight,
               problem.dtype, result, bias, addend, allows_tf32(problem.shape, problem.precision)},
              {stream, call.library, cuda::kLibraryWorkspaceBytes});
  };
  launch_filter_and_norm(call, stream);
  multiply(call.normalized, c, given.expand_weight, given.expand_bias, call.activated, k, nullptr);
  launch_gelu(call, stream);
  if (given.has_grn()) launch_response(call, stream);
  const bool is_scaled = problem.sample_scale.given || given.layer_scale != nullptr;
  multiply(call.activated, k, given.project_weight, given.project_bias, problem.y.data, c,
           is_scaled ? nullptr : problem.x.data);
  if (is_scaled) launch_residual(call, stream);
}
#endif

}  // namespace

std::optional<Inference> Inference::of(const ForwardArguments& arguments, const Options& options) {
  const DType dtype = arguments.branch_dtype;
  if (arguments.x.dtype != dtype || arguments.parameters.expand_weight.dtype != dtype ||
      !arguments.x.device.is_cuda() || arguments.saved || arguments.pixel_tokens || !options.variant.empty())
    return std::nullopt;
#if NEARLIGHT_HAS_CUDA
  if (!cuda::has_library_products()) return std::nullopt;
#endif

  // The checks know only float32 parameters, and read none.
  ForwardArguments as_floats = arguments;
  bool are_readable = true;
  const auto take = [&](TensorView& view) -> const void* {
    are_readable = are_readable && view.dtype == dtype &&
                   reinterpret_cast<std::uintptr_t>(view.data) % kActivationAlignment == 0;
    view.dtype = DType::f32;
    return view.data;
  };
  const auto if_given = [&](std::optional<TensorView>& view) { return view ? take(*view) : nullptr; };
  Parameters& all = as_floats.parameters;
  const ParameterPointers<const void> parameters{
      take(all.dwconv_weight),  take(all.dwconv_bias),  take(all.norm_weight),    take(all.norm_bias),
      take(all.expand_weight),  take(all.expand_bias),  if_given(all.grn_weight), if_given(all.grn_bias),
      take(all.project_weight), take(all.project_bias), if_given(all.layer_scale)};
  if (!are_readable) return std::nullopt;

  ForwardProblem problem =
      check_forward({kOperation, "x", arguments.x, Pointers::required}, as_floats, options);
  problem.parameters = {};
  if (problem.x.layout != Layout::nhwc || problem.y.layout != Layout::nhwc || problem.shape.tokens() == 0 ||
      !pays(problem))
    return std::nullopt;
  return Inference(arguments.x.device, problem, parameters);
}

std::size_t Inference::workspace_bytes() const {
  WorkspaceCarver counter;
  lay_out({problem_}, counter);
  return counter.used_bytes();
}

void Inference::run([[maybe_unused]] const Context& context) const {
  const Shape& shape = problem_.shape;
  if (Explanation::is_wanted()) {
    Explanation::give(kOperation,
                      fmt::format("B={} C={} H={} W={} K={} {}", shape.batch, shape.channels, shape.height,
                                  shape.width, shape.hidden, name_of(problem_.dtype)),
                      "direct");
  }
  const DeviceScope scope(device_);
#if NEARLIGHT_HAS_CUDA
  WorkspaceCarver carver(context.workspace);
  run_steps(lay_out({problem_, parameters_}, carver), context.stream);
#endif
}

}  // namespace nearlight::convnext::direct
