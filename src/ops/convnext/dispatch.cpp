#include "ops/convnext/dispatch.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "nearlight/runtime.hpp"
#include "ops/convnext/validate.hpp"
#include "ops/convnext/variants.hpp"

namespace nearlight::convnext {
namespace {

const Pass<ForwardProblem>& pass_of(const Variant& variant, const ForwardProblem& /*which*/) {
  return variant.forward;
}
const Pass<BackwardProblem>& pass_of(const Variant& variant, const BackwardProblem& /*which*/) {
  return variant.backward;
}

template <class Problem>
const Pass<Problem>& choose_pass(const ArgumentChecker& check, const Problem& problem,
                                 std::string_view name) {
  const DeviceProperties& device = properties_of(check.device());
  for (const Variant& variant : variant_table()) {
    if ((name.empty() ? variant.is_preferred(problem.shape, problem.dtype, problem.precision)
                      : name == variant.name) &&
        variant.runs(device, problem.dtype)) {
      return pass_of(variant, problem);
    }
  }
  check.fail("variant", fmt::format("must be one of {} for {} on {}, but is '{}'",
                                    fmt::join(variants(check.device(), problem.dtype), ", "),
                                    name_of(problem.dtype), to_string(check.device()), name));
}

template <class Problem>
std::size_t bytes_for(const ArgumentChecker& check, const Problem& problem, const Pass<Problem>& pass) {
  return problem.shape.tokens() == 0 ? 0 : pass.workspace_bytes(problem, properties_of(check.device()));
}

// The results that are sums over tokens.
std::vector<std::pair<float*, std::size_t>> sums_of(const ForwardProblem& problem) {
  return {{problem.global_norm,
           static_cast<std::size_t>(problem.shape.batch) * static_cast<std::size_t>(problem.shape.hidden)}};
}

std::vector<std::pair<float*, std::size_t>> sums_of(const BackwardProblem& problem) {
  const auto c = static_cast<std::size_t>(problem.shape.channels);
  const auto k = static_cast<std::size_t>(problem.shape.hidden);
  const ParameterPointers<float>& grad = problem.grad;
  return {{grad.dwconv_weight, c * kFilterTaps},
          {grad.dwconv_bias, c},
          {grad.norm_weight, c},
          {grad.norm_bias, c},
          {grad.expand_weight, k * c},
          {grad.expand_bias, k},
          {grad.grn_weight, k},
          {grad.grn_bias, k},
          {grad.project_weight, c * k},
          {grad.project_bias, c},
          {grad.layer_scale, c}};
}

template <class Problem>
void run(const ArgumentChecker& check, const Problem& problem, std::string_view variant,
         const Context& context) {
  const Pass<Problem>& pass = choose_pass(check, problem, variant);
  check.workspace(context, bytes_for(check, problem, pass));
  const DeviceScope scope(check.device());
  if (problem.shape.tokens() != 0) {
    pass.run(problem, properties_of(check.device()), context);
    return;
  }
  for (const auto& [data, count] : sums_of(problem)) {
    if (data != nullptr) fill_bytes(data, check.device(), 0, count * sizeof(float), context.stream);
  }
}

ArgumentChecker checker_for(const ForwardArguments& arguments, Pointers pointers) {
  return {"convnext::forward", "x", arguments.x, pointers};
}

ArgumentChecker checker_for(const BackwardArguments& arguments, Pointers pointers) {
  return {"convnext::backward", "x", arguments.x, pointers};
}

}  // namespace

std::size_t dispatch_workspace_bytes(const ArgumentChecker& check, const BackwardProblem& problem,
                                     std::string_view variant) {
  return bytes_for(check, problem, choose_pass(check, problem, variant));
}

void dispatch(const ArgumentChecker& check, const BackwardProblem& problem, std::string_view variant,
              const Context& context) {
  run(check, problem, variant, context);
}

std::size_t forward_workspace_bytes(const ForwardArguments& arguments, const Options& options) {
  const ArgumentChecker check = checker_for(arguments, Pointers::ignored);
  const ForwardProblem problem = check_forward(check, arguments, options);
  return bytes_for(check, problem, choose_pass(check, problem, options.variant));
}

void forward(const ForwardArguments& arguments, const Context& context, const Options& options) {
  const ArgumentChecker check = checker_for(arguments, Pointers::required);
  run(check, check_forward(check, arguments, options), options.variant, context);
}

std::size_t backward_workspace_bytes(const BackwardArguments& arguments, const Options& options) {
  const ArgumentChecker check = checker_for(arguments, Pointers::ignored);
  return dispatch_workspace_bytes(check, check_backward(check, arguments, options), options.variant);
}

void backward(const BackwardArguments& arguments, const Context& context, const Options& options) {
  const ArgumentChecker check = checker_for(arguments, Pointers::required);
  run(check, check_backward(check, arguments, options), options.variant, context);
}

std::vector<std::string> variants(Device device, DType branch_dtype) {
  const DeviceProperties& properties = properties_of(device);
  std::vector<std::string> names;
  for (const Variant& variant : variant_table()) {
    if (variant.runs(properties, branch_dtype)) names.emplace_back(variant.name);
  }
  return names;
}

}  // namespace nearlight::convnext
