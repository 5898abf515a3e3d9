#include "results/table.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <sstream>

#include "base/text.hpp"
#include "judge/eval/score.hpp"

namespace nearlight::harness {
namespace {

constexpr std::string_view kRow =
    "{:>3}  {:<{}}  {:<7}  {:>7}  {:>10}  {:>14}  {:>9}  {:>8}  {:>11}  {:>8}  {:>5}\n";

// In the unit of whichever ceiling bounds the case.
std::string rate(const CaseResult& result, const Ceilings& ceilings) {
  if (!result.timing) return "-";
  const auto bytes = static_cast<double>(result.spec.bytes);
  const auto flops = static_cast<double>(result.spec.flops);
  const double us = result.timing->median_us;
  if (ceilings.flops_per_second > 0 && flops / ceilings.flops_per_second > bytes / ceilings.bytes_per_second)
    return fmt::format("{:.3g} TFLOP/s", flops / us / 1e6);
  return fmt::format(fmt::runtime(bytes / us < 1e5 ? "{:.3g} GB/s" : "{:.0f} GB/s"), bytes / us / 1e3);
}

// Behind a bar, so that nothing a solution prints can pass for a row.
std::string last_lines(const std::string& log) {
  constexpr std::size_t kMostLines = 20;
  constexpr std::size_t kLongestLine = 300;
  std::vector<std::string> lines;
  std::istringstream stream(log);
  for (std::string line; std::getline(stream, line);) lines.push_back(line.substr(0, kLongestLine));
  std::string text;
  for (std::size_t at = lines.size() - std::min(lines.size(), kMostLines); at < lines.size(); ++at)
    text += "     | " + printable(lines[at]) + "\n";
  return text;
}

std::string disturbed_times(const Evaluation& evaluation, const char* lead) {
  const auto count = std::ranges::count_if(
      evaluation.cases, [](const CaseResult& result) { return !result.disturbances.empty(); });
  return count == 0 ? "" : lead + counted(static_cast<std::size_t>(count), "time") + " disturbed";
}

}  // namespace

std::string cell(std::optional<double> value, std::string_view format, double scale) {
  return value ? fmt::format(fmt::runtime(format), *value * scale) : "-";
}

Table::Table(std::span<const Case> cases) {
  for (const Case& spec : cases) label_width_ = std::max(label_width_, printable(spec.label).size());
}

std::string Table::heading(const Evaluation& evaluation) const {
  const Protocol& protocol = evaluation.protocol;
  const Ceilings& ceilings = evaluation.ceilings;
  std::string text = fmt::format("task      {}\n", printable(evaluation.task.name));
  if (const Task& task = evaluation.task; task.fast_limit) {
    text += fmt::format("precision {}: relative L2 error up to {:g}\n", task.precision(),
                        task.cases.front().gate.relative_l2.value_or(0));
  }
  if (!evaluation.solution.name.empty())
    text += fmt::format("solution  {}\n", printable(evaluation.solution.name));
  text +=
      fmt::format("device    {}, {}\n", to_string(evaluation.device), printable(evaluation.properties.name));
  text += fmt::format("effort    {}: {} checked (seed {}), {}, median of {}, cold cache\n", protocol.effort,
                      counted(protocol.checked_draws, "draw"), evaluation.seed,
                      counted(protocol.warmup_calls, "warm-up call"), protocol.timed_calls);
  text += fmt::format(
      "timer     {}{}\n", evaluation.timer,
      evaluation.timer_caveat.empty() ? "" : ", NOT CUPTI (" + printable(evaluation.timer_caveat) + ")");
  text += fmt::format("baseline  {}\n", printable(evaluation.baseline));
  text += fmt::format("ceilings  {:.0f} GB/s copy", ceilings.bytes_per_second / 1e9);
  if (ceilings.flops_per_second > 0)
    text += fmt::format(", {:.3g} TFLOP/s {}", ceilings.flops_per_second / 1e12,
                        flops_dtype_name(ceilings.flops_dtype));
  text += "\n\n";
  return text + fmt::format(kRow, "#", "case", label_width_, "verdict", "error", "time µs", "rate",
                            "bound µs", "of bound", "baseline µs", "speed-up", "SOL");
}

std::string Table::row(const CaseResult& result, const Ceilings& ceilings) const {
  const CaseScore found = score(result);
  std::string text = fmt::format(
      kRow, result.spec.number, printable(result.spec.label), label_width_, words_for(result.verdict).table,
      cell(found.error, "{:.1e}"), cell(found.us, "{:.1f}"), rate(result, ceilings),
      result.spec.timed ? cell(result.bound_us, "{:.1f}") : "-", cell(found.share_of_bound, "{:.1f}%", 100),
      result.baseline ? cell(result.baseline->median_us, "{:.1f}") : "-", cell(found.speedup, "{:.2f}x"),
      cell(found.sol_score, "{:.3f}"));
  if (!result.message.empty()) text += fmt::format("     {}\n", printable(result.message));
  for (const std::string& warning : result.warnings)
    text += fmt::format("     warning: {}\n", printable(warning));
  for (const std::string& cause : result.disturbances)
    text += fmt::format("     disturbed: {}\n", printable(cause));
  if (result.verdict != Verdict::passed && result.verdict != Verdict::compile_error)
    text += last_lines(result.log);
  return text;
}

std::string Table::summary(const Evaluation& evaluation) {
  const Summary found = summarize(evaluation.cases);
  std::string text = fmt::format("{}/{} passed", found.passed, found.cases);
  if (found.cases < evaluation.task.cases.size())
    text += fmt::format(" (of the task's {} cases)", evaluation.task.cases.size());
  if (found.passed < found.cases) text += "; a suite with a failed case has no time";
  if (found.geometric_mean_us && found.arithmetic_mean_us) {
    text += fmt::format("; geometric mean {:.1f} µs, arithmetic mean {:.1f} µs", *found.geometric_mean_us,
                        *found.arithmetic_mean_us);
  }
  if (found.geometric_mean_speedup && found.mean_sol_score) {
    text += fmt::format("; {}/{} faster than the baseline, mean speed-up {:.2f}x; SOL score {:.3f}",
                        found.faster, found.timed, *found.geometric_mean_speedup, *found.mean_sol_score);
  }
  text += disturbed_times(evaluation, "; ");
  return text + "\n";
}

std::string set_summary(std::span<const Evaluation> evaluations, std::span<const LeftOut> left_out) {
  constexpr std::string_view kLine = "{:<{}}  {:>7}  {:>10}  {:>8}  {:>5}{}\n";
  std::size_t width = 4;
  for (const Evaluation& evaluation : evaluations)
    width = std::max(width, printable(evaluation.task.title()).size());
  std::string text = fmt::format(kLine, "task", width, "passed", "time µs", "speed-up", "SOL", "");
  std::size_t passed = 0;
  std::size_t scored = 0;
  double scores = 0;
  for (const Evaluation& evaluation : evaluations) {
    const Summary found = summarize(evaluation.cases);
    text += fmt::format(
        kLine, printable(evaluation.task.title()), width, fmt::format("{}/{}", found.passed, found.cases),
        cell(found.geometric_mean_us, "{:.1f}"), cell(found.geometric_mean_speedup, "{:.2f}x"),
        cell(found.mean_sol_score, "{:.3f}"), disturbed_times(evaluation, "  "));
    passed += found.passed == found.cases ? 1 : 0;
    scored += found.mean_sol_score ? 1 : 0;
    scores += found.mean_sol_score.value_or(0);
  }
  for (const LeftOut& member : left_out)
    text += fmt::format("{}: not evaluated: {}\n", printable(member.name), printable(member.cause));
  text += fmt::format("\n{}/{} tasks passed", passed, evaluations.size());
  if (!left_out.empty()) text += fmt::format(", and {} not evaluated", left_out.size());
  if (scored > 0 && scored == evaluations.size())
    text += fmt::format("; mean SOL score {:.3f}", scores / static_cast<double>(scored));
  return text + "\n";
}

}  // namespace nearlight::harness
