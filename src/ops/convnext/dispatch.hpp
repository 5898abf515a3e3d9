#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "core/argument_checker.hpp"
#include "ops/convnext/problem.hpp"

namespace nearlight::convnext {

/// One way to compute the block. It is called with at least one token and a workspace that is large enough.
struct Variant {
  std::string_view name;
  DeviceKind kind;
  std::size_t (*backward_workspace_bytes)(const BackwardProblem&, const DeviceProperties&);
  void (*backward)(const BackwardProblem&, const DeviceProperties&, const Context&);
};

/// Every variant of this build, the preferred ones first.
std::span<const Variant> variant_table();

std::size_t dispatch_workspace_bytes(const ArgumentChecker& check, const BackwardProblem& problem,
                                     std::string_view variant);

void dispatch(const ArgumentChecker& check, const BackwardProblem& problem, std::string_view variant,
              const Context& context);

}  // namespace nearlight::convnext
