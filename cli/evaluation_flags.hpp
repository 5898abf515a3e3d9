// The flags that `bench`, `eval` and `profile` share, and what they select.
#pragma once

#include "bench.hpp"
#include "judge/eval/session.hpp"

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

Option precision_flag(std::string& precision);
std::vector<Option> bench_flags(BenchOptions& options);
std::vector<Option> subject_flags(SubjectOptions& options);

/// A title that ends in " (fast)" names the task's fast mode.
std::pair<std::string, std::string> name_and_precision(const std::string& title,
                                                       const std::string& precision);

/// These throw InvalidArgument. Some problems are run once on `device`, to learn their tensors.
harness::Task task_for(const SubjectOptions& options, const std::string& device = "auto",
                       bool is_one_of_many = false);
harness::Task in_mode(harness::Task task, const std::string& precision);
harness::SessionOptions session_options(const SubjectOptions& options, Device device);

}  // namespace nearlight::cli
