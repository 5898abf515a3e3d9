#pragma once

#include <cstdint>

#include "eval/result.hpp"
#include "task/program.hpp"

namespace nearlight::harness {

/// Where and how cases are evaluated.
struct Bench {
  Device device{};
  StreamView stream{};
  Timer* timer = nullptr;
  Protocol protocol{};
  Ceilings ceilings{};
  std::uint64_t seed = 0;  ///< with a case's number, it fixes all of that case's draws
};

/// An evaluation that has no cases yet.
Evaluation begin_evaluation(const Task& task, const Bench& bench);

/// Checks the solution on fresh draws and, if it passes, times it and the baseline. A failure of the task's
/// code or of the device becomes the case's verdict.
CaseResult evaluate_case(const Case& spec, const TaskCode& code, const Bench& bench);

}  // namespace nearlight::harness
