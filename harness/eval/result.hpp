// What an evaluation found. Every kind of report is written from these types.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "task/task.hpp"
#include "timing/ceilings.hpp"
#include "timing/protocol.hpp"

namespace nearlight::harness {

enum class Verdict : std::uint8_t {
  passed,
  wrong,  ///< a result failed its gate
  error,  ///< the case could not be run to its end
};

struct CaseResult {
  Case spec{};
  Verdict verdict = Verdict::error;
  std::string message{};  ///< why the case failed, or why it has no baseline
  int draws_passed = 0;
  std::vector<ResultCheck> checks{};  ///< per result, the worst over all draws
  std::size_t workspace_bytes = 0;
  double bound_us = 0;
  std::optional<Timing> timing{};  ///< a wrong answer has none
  std::optional<Timing> baseline{};
};

struct Evaluation {
  Task task{};
  Device device{};
  DeviceProperties properties{};
  Protocol protocol{};
  std::uint64_t seed = 0;
  std::string timer{};
  std::string timer_caveat{};
  std::string baseline{};
  Ceilings ceilings{};
  std::vector<CaseResult> cases{};
};

}  // namespace nearlight::harness
