// The run over tasks and cases, for `bench` and `eval`.
#pragma once

#include "evaluation_flags.hpp"

namespace nearlight::cli {

struct EvalOptions {
  BenchOptions bench;
  SubjectOptions subject;
  std::optional<std::string> trace;
  std::optional<std::string> shard;
  bool resume = false;
  bool prepare = false;
  std::optional<std::uint32_t> jobs;
  std::vector<std::string> set;  ///< the names or folders of several tasks, in place of `subject.task`
  bool trusted = false;          ///< native solutions run in this process
  std::shared_ptr<harness::Workbench> workbench;              ///< a worker's, which outlives the run
  std::function<void(const harness::Evaluation&)> on_result;  ///< of a single task
};

/// Those that `bench` and `eval` have for traces and sets.
std::vector<Option> run_flags(EvalOptions& options);

/// Prints what the compiler said, if the session's solution did not build.
void show_build_failure(const harness::Session& session);

ExitCode evaluate(const EvalOptions& options);

}  // namespace nearlight::cli
