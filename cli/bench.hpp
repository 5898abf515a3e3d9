#pragma once

#include "command.hpp"

namespace nearlight::cli {

struct BenchOptions {
  std::string task;
  std::string device = "auto";
  std::vector<std::string> cases;
  std::optional<std::string> coverage;
  std::optional<std::string> effort;
  std::string precision = "accurate";
  std::optional<std::uint32_t> draws;
  std::optional<std::uint32_t> seed;
  std::optional<std::string> json;
  std::optional<std::string> markdown;  ///< only for a runner of its own
  std::optional<std::string> record;    ///< only for tasks
};

/// Sends `nearlight bench NAME` to a runner with a protocol of its own. It stands at namespace scope.
struct SuiteRegistration {
  using Run = ExitCode (*)(const BenchOptions&);
  SuiteRegistration(const char* name, Run run);
};

}  // namespace nearlight::cli
