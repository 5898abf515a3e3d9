#include "report/table.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "eval/score.hpp"
#include "support/text.hpp"

namespace nearlight::harness {
namespace {

constexpr std::string_view kRow = "{:>3}  {:<{}}  {:<7}  {:>7}  {:>10}  {:>9}  {:>8}  {:>11}  {:>8}  {:>5}\n";

std::string cell(std::optional<double> value, std::string_view format, double scale = 1) {
  return value ? fmt::format(fmt::runtime(format), *value * scale) : "-";
}

std::string counted(int count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace

Table::Table(std::span<const Case> cases) {
  for (const Case& spec : cases) label_width_ = std::max(label_width_, printable(spec.label).size());
}

std::string Table::heading(const Evaluation& evaluation) const {
  const Protocol& protocol = evaluation.protocol;
  const Ceilings& ceilings = evaluation.ceilings;
  std::string text = fmt::format("task      {}\n", printable(evaluation.task.name));
  text +=
      fmt::format("device    {}, {}\n", to_string(evaluation.device), printable(evaluation.properties.name));
  text += fmt::format("effort    {}: {} checked (seed {}), {}, median of {}, cold cache\n", protocol.effort,
                      counted(protocol.checked_draws, "draw"), evaluation.seed,
                      counted(protocol.warmup_calls, "warm-up call"), protocol.timed_calls);
  text += fmt::format(
      "timer     {}{}\n", evaluation.timer,
      evaluation.timer_caveat.empty() ? "" : ", NOT CUPTI (" + printable(evaluation.timer_caveat) + ")");
  text += fmt::format("baseline  {}\n", printable(evaluation.baseline));
  text += fmt::format("ceilings  {:.0f} GB/s copy, {:.3g} TFLOP/s {}\n\n", ceilings.bytes_per_second / 1e9,
                      ceilings.flops_per_second / 1e12, name_of(ceilings.flops_dtype));
  return text + fmt::format(kRow, "#", "case", label_width_, "verdict", "error", "time µs", "bound µs",
                            "of bound", "baseline µs", "speed-up", "SOL");
}

std::string Table::row(const CaseResult& result) const {
  const CaseScore found = score(result);
  const std::string text = fmt::format(
      kRow, result.spec.number, printable(result.spec.label), label_width_, words_for(result.verdict).table,
      cell(found.error, "{:.1e}"), cell(found.us, "{:.1f}"),
      result.spec.timed ? cell(result.bound_us, "{:.1f}") : "-", cell(found.share_of_bound, "{:.1f}%", 100),
      result.baseline ? cell(result.baseline->median_us, "{:.1f}") : "-", cell(found.speedup, "{:.2f}x"),
      cell(found.sol_score, "{:.3f}"));
  return result.message.empty() ? text : fmt::format("{}     {}\n", text, printable(result.message));
}

std::string Table::summary(const Evaluation& evaluation) {
  const Summary found = summarize(evaluation.cases);
  std::string text = fmt::format("\n{}/{} passed", found.passed, found.cases);
  if (found.cases < evaluation.task.cases.size())
    text += fmt::format(" (of the task's {} cases)", evaluation.task.cases.size());
  if (found.passed < found.cases) text += "; a suite with a failed case has no time";
  if (found.geometric_mean_us && found.arithmetic_mean_us) {
    text += fmt::format("; geometric mean {:.1f} µs, arithmetic mean {:.1f} µs", *found.geometric_mean_us,
                        *found.arithmetic_mean_us);
  }
  if (found.mean_speedup && found.mean_sol_score) {
    text += fmt::format("; {}/{} faster than the baseline, mean speed-up {:.2f}x; SOL score {:.3f}",
                        found.faster, found.timed, *found.mean_speedup, *found.mean_sol_score);
  }
  return text + "\n";
}

}  // namespace nearlight::harness
