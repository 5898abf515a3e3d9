#pragma once

#include <cstddef>
#include <string_view>

#include "core/argument_checker.hpp"
#include "ops/convnext/problem.hpp"

namespace nearlight::convnext {

std::size_t dispatch_workspace_bytes(const ArgumentChecker& check, const BackwardProblem& problem,
                                     std::string_view variant);

void dispatch(const ArgumentChecker& check, const BackwardProblem& problem, std::string_view variant,
              const Context& context);

}  // namespace nearlight::convnext
