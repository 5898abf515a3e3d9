// What `bench`, `eval` and `profile` share: their flags, and the run over tasks and cases.
#pragma once

#include "bench.hpp"
#include "eval/session.hpp"

namespace nearlight::cli {

/// Which solution runs on which task, and for how long it may.
struct SubjectOptions {
  std::optional<std::string> task;
  std::optional<std::string> solution;
  std::optional<std::string> definition;
  std::optional<std::string> workload;
  std::optional<double> timeout;
  std::optional<double> compile_timeout;
};

struct EvalOptions {
  BenchOptions bench;
  SubjectOptions subject;
  std::optional<std::string> trace;
  std::optional<std::string> shard;
  bool resume = false;
  std::vector<std::string> set;  ///< the names or folders of several tasks, in place of `subject.task`
  bool trusted = false;          ///< native solutions run in this process
};

Option precision_flag(std::string& precision);
std::vector<Option> bench_flags(BenchOptions& options);
std::vector<Option> subject_flags(SubjectOptions& options);

/// These throw InvalidArgument.
harness::Task task_for(const SubjectOptions& options);
harness::Task in_mode(harness::Task task, const std::string& precision);
harness::SessionOptions session_options(const SubjectOptions& options, Device device);

/// Prints what the compiler said, if the session's solution did not build.
void show_build_failure(const harness::Session& session);

ExitCode evaluate(const EvalOptions& options);

}  // namespace nearlight::cli
