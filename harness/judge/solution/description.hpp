#pragma once

#include "judge/solution/build.hpp"
#include "task/task.hpp"

namespace nearlight::harness {

/// Gives an outline its cases, which a child learns from the problem's code; any other task has them already.
/// They are kept in the cache while the problem's files stay as they are. Throws InvalidArgument.
/// With `shares_child` the child may have run other problems' references, and may go on to more.
Task with_cases(Task task, Device device, double timeout_seconds, bool shares_child = false);

/// That kind of idle child.
inline constexpr const char* kProblemCode = "problems";

}  // namespace nearlight::harness
