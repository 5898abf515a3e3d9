#include "eval/score.hpp"

#include <algorithm>
#include <cmath>

namespace nearlight::harness {

double bound_us(const Case& spec, const Ceilings& ceilings) {
  return 1e6 * std::max(static_cast<double>(spec.bytes) / ceilings.bytes_per_second,
                        static_cast<double>(spec.flops) / ceilings.flops_per_second);
}

double sol_score(double time, double baseline, double bound) {
  // The ceilings are measured, so a time can beat the bound; the formula would then pass 1 and meet a pole.
  if (time <= bound) return 1;
  if (baseline <= bound) return 0;
  return 1 / (1 + ((time - bound) / (baseline - bound)));
}

CaseScore score(const CaseResult& result) {
  CaseScore found;
  for (const ResultCheck& check : result.checks) {
    if (!check.limit) found.error = std::max(found.error.value_or(0), check.relative_l2);
  }
  if (!result.timing) return found;
  const double us = result.timing->median_us;
  found.us = us;
  found.share_of_bound = result.bound_us / us;
  if (result.baseline) {
    found.speedup = result.baseline->median_us / us;
    found.sol_score = sol_score(us, result.baseline->median_us, result.bound_us);
  }
  return found;
}

Summary summarize(std::span<const CaseResult> results) {
  Summary summary{.cases = results.size()};
  std::size_t compared = 0;
  double logs = 0;
  double times = 0;
  double speedups = 0;
  double scores = 0;
  for (const CaseResult& result : results) {
    if (result.verdict == Verdict::passed) ++summary.passed;
    const CaseScore found = score(result);
    if (!found.us) continue;
    ++summary.timed;
    logs += std::log(*found.us);
    times += *found.us;
    if (!found.speedup || !found.sol_score) continue;
    ++compared;
    if (*found.speedup > 1) ++summary.faster;
    speedups += *found.speedup;
    scores += *found.sol_score;
  }
  if (summary.passed < summary.cases || summary.timed == 0) return summary;
  const auto count = static_cast<double>(summary.timed);
  summary.geometric_mean_us = std::exp(logs / count);
  summary.arithmetic_mean_us = times / count;
  if (compared == summary.timed) {
    summary.mean_speedup = speedups / count;
    summary.mean_sol_score = scores / count;
  }
  return summary;
}

}  // namespace nearlight::harness
