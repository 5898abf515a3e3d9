#pragma once

#include "judge/eval/examiner.hpp"
#include "judge/eval/result.hpp"
#include "task/program.hpp"

namespace nearlight::harness {

/// An evaluation that has no cases yet.
Evaluation begin_evaluation(const Task& task, const Bench& bench);

/// Checks the solution on fresh draws and, if it passes, times it and the baseline. A failure of the
/// solution, the task's code or the device becomes the case's verdict.
CaseResult evaluate_case(const Case& spec, Examiner& examiner, Runner& solution, const Bench& bench,
                         std::span<Peer> peers = {});

/// With all code in this process.
CaseResult evaluate_case(const Case& spec, const TaskCode& code, const Bench& bench);

}  // namespace nearlight::harness
