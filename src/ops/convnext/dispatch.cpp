#include "ops/convnext/dispatch.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>

#include "nearlight/runtime.hpp"
#include "ops/convnext/cpu/backward.hpp"
#include "ops/convnext/cuda/backward.hpp"
#include "ops/convnext/validate.hpp"

namespace nearlight::convnext {
namespace {

constexpr std::array kVariants{
#if NEARLIGHT_HAS_CUDA
    Variant{"portable", DeviceKind::cuda, gpu::backward_workspace_bytes, gpu::backward},
#endif
    Variant{"blas", DeviceKind::cpu, cpu::backward_workspace_bytes, cpu::backward},
};

const Variant& choose_variant(const ArgumentChecker& check, const DeviceProperties& device,
                              std::string_view name) {
  for (const Variant& variant : kVariants) {
    if (variant.kind == device.kind && (name.empty() || name == variant.name)) return variant;
  }
  check.fail("variant",
             fmt::format("must be one of {} on {}, but is '{}'", fmt::join(variants(check.device()), ", "),
                         to_string(check.device()), name));
}

// A sum over no tokens.
void zero_gradients(const BackwardProblem& problem, Device device, StreamView stream) {
  const auto c = static_cast<std::size_t>(problem.shape.channels);
  const auto k = static_cast<std::size_t>(problem.shape.hidden);
  const ParameterPointers<float>& grad = problem.grad;
  for (const auto& [data, count] : {std::pair{grad.dwconv_weight, c * kFilterTaps},
                                    {grad.dwconv_bias, c},
                                    {grad.norm_weight, c},
                                    {grad.norm_bias, c},
                                    {grad.expand_weight, k * c},
                                    {grad.expand_bias, k},
                                    {grad.grn_weight, k},
                                    {grad.grn_bias, k},
                                    {grad.project_weight, c * k},
                                    {grad.project_bias, c}}) {
    fill_bytes(data, device, 0, count * sizeof(float), stream);
  }
}

ArgumentChecker backward_checker(const BackwardArguments& arguments, Pointers pointers) {
  return {"convnext::backward", "x", arguments.x, pointers};
}

}  // namespace

std::span<const Variant> variant_table() { return kVariants; }

std::size_t dispatch_workspace_bytes(const ArgumentChecker& check, const BackwardProblem& problem,
                                     std::string_view variant) {
  const DeviceProperties& device = properties_of(check.device());
  const Variant& chosen = choose_variant(check, device, variant);
  return problem.shape.tokens() == 0 ? 0 : chosen.backward_workspace_bytes(problem, device);
}

void dispatch(const ArgumentChecker& check, const BackwardProblem& problem, std::string_view variant,
              const Context& context) {
  check.workspace(context, dispatch_workspace_bytes(check, problem, variant));
  const DeviceProperties& device = properties_of(check.device());
  const DeviceScope scope(check.device());
  if (problem.shape.tokens() == 0) {
    zero_gradients(problem, check.device(), context.stream);
  } else {
    choose_variant(check, device, variant).backward(problem, device, context);
  }
}

std::size_t backward_workspace_bytes(const BackwardArguments& arguments, const Options& options) {
  const ArgumentChecker check = backward_checker(arguments, Pointers::ignored);
  return dispatch_workspace_bytes(check, check_backward(check, arguments, options), options.variant);
}

void backward(const BackwardArguments& arguments, const Context& context, const Options& options) {
  const ArgumentChecker check = backward_checker(arguments, Pointers::required);
  dispatch(check, check_backward(check, arguments, options), options.variant, context);
}

std::vector<std::string> variants(Device device) {
  const DeviceKind kind = properties_of(device).kind;
  std::vector<std::string> names;
  for (const Variant& variant : kVariants) {
    if (variant.kind == kind) names.emplace_back(variant.name);
  }
  return names;
}

}  // namespace nearlight::convnext
