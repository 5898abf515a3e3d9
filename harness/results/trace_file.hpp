// SOL-ExecBench's trace: a line of JSON for each case. Each also holds what is needed to resume a run.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/json.hpp"
#include "judge/eval/result.hpp"
#include "results/outputs.hpp"

namespace nearlight::harness {

/// What decides whether a line's verdict still holds.
struct Provenance {
  std::string digest{};  ///< of what was known before the run: the case, the code, the device and the effort
  Json files{};          ///< what the code turned out to use
  std::string record{};  ///< the digest of the run's record, on its last line
};

std::string trace_line(const Evaluation& evaluation, const CaseResult& result, const Provenance& provenance);

/// What a trace keeps of a case, and of the run that it was in.
struct TracedResult {
  CaseResult result{};
  std::uint64_t seed = 0;
  std::string timer{};
  Provenance provenance{};
};

/// It only ever grows, but for a last line that was cut short.
class TraceFile {
 public:
  /// If the file is no trace, the first line replaces it. Throws InvalidArgument if it is to be resumed and
  /// is damaged.
  TraceFile(Output output, bool resume);

  /// What earlier runs found under this digest, in the trace's order.
  [[nodiscard]] std::vector<TracedResult> earlier(const Case& spec, const std::string& digest) const;

  /// Whether several processes can add to it and read it back.
  [[nodiscard]] bool can_be_shared() const;

  /// The line is on the disk when this returns. Throws Error.
  void append(const std::string& line);

 private:
  [[nodiscard]] const OutputFile& file() const { return output_.file(); }
  void read_earlier();
  void mend_last_line();

  Output output_;
  FileDescriptor open_;
  std::multimap<std::string, TracedResult> earlier_;
};

}  // namespace nearlight::harness
