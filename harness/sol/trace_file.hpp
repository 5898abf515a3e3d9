// SOL-ExecBench's trace: a line of JSON for each case. Each also holds what is needed to resume a run.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "eval/result.hpp"
#include "support/process.hpp"

namespace nearlight::harness {

/// `digest` stands for all that the result depends on: the case, the solution, the device and the effort.
std::string trace_line(const Evaluation& evaluation, const CaseResult& result, const std::string& digest);

/// What a trace keeps of a case, and of the run that it was in.
struct TracedResult {
  CaseResult result{};
  std::uint64_t seed = 0;
  std::string timer{};
};

class TraceFile {
 public:
  /// Without `resume`, the first new line replaces what the file held. Throws InvalidArgument if it cannot be
  /// written, or is to be resumed and is not a trace.
  TraceFile(const std::filesystem::path& path, bool resume);

  /// What an earlier run found for this case.
  [[nodiscard]] std::optional<TracedResult> earlier(const Case& spec, const std::string& digest) const;

  /// The line is on the disk when this returns. Throws Error.
  void append(const std::string& line);

 private:
  void read_earlier();

  std::filesystem::path path_;
  bool keeps_lines_;
  FileDescriptor file_;
  std::map<std::string, TracedResult> earlier_;
};

}  // namespace nearlight::harness
