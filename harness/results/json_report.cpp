#include "results/json_report.hpp"

#include "base/json.hpp"
#include "base/scrub.hpp"
#include "judge/eval/score.hpp"

namespace nearlight::harness {
namespace {

constexpr int kReportVersion = 1;

Json describe(const std::optional<Timing>& timing) {
  if (!timing) return nullptr;
  Json timeline = Json::array();
  for (const Activity& activity : timing->timeline) {
    timeline.push_back(
        {{"name", activity.name}, {"start_us", activity.start_us}, {"end_us", activity.end_us}});
  }
  return {{"median_us", timing->median_us}, {"samples_us", timing->samples_us}, {"timeline", timeline}};
}

Json describe(const CaseResult& result) {
  const records::Scrubber scrub;
  Json warnings = Json::array();
  for (const std::string& warning : result.warnings) warnings.push_back(scrub(warning));
  const Case& spec = result.spec;
  Json axes = Json::object();
  for (const Axis& axis : spec.axes) axes[axis.name] = axis.extent;
  Json checks = Json::array();
  for (const ResultCheck& check : result.checks) {
    checks.push_back({{"name", check.name},
                      {"relative_l2", check.limit ? Json() : Json(check.relative_l2)},
                      {"limit", check.limit},
                      {"largest_error", check.largest_error},
                      {"failure", unless_empty(check.failure)}});
  }
  const CaseScore found = score(result);
  const auto billions_a_second = [&](std::int64_t count) {
    return found.us ? Json(static_cast<double>(count) / *found.us / 1e3) : Json();
  };
  return {{"number", spec.number},
          {"label", spec.label},
          {"axes", axes},
          {"verdict", words_for(result.verdict).json},
          {"message", unless_empty(scrub.lines(result.message))},
          {"warnings", warnings},
          {"disturbances", result.disturbances},
          {"log", unless_empty(scrub.lines(result.log))},
          {"draws_passed", result.draws_passed},
          {"error", found.error},
          {"results", checks},
          {"bytes", spec.bytes},
          {"flops", spec.flops},
          {"workspace_bytes", result.workspace_bytes},
          {"time_us", found.us},
          {"bound_us", result.bound_us},
          {"share_of_bound", found.share_of_bound},
          {"gb_per_second", billions_a_second(spec.bytes)},
          {"gflop_per_second", billions_a_second(spec.flops)},
          {"speedup", found.speedup},
          {"sol_score", found.sol_score},
          {"published", {{"baseline_us", spec.published.baseline_us}, {"bound_us", spec.published.bound_us}}},
          {"solution", describe(result.timing)},
          {"baseline", describe(result.baseline)}};
}

Json describe(const Summary& summary) {
  return {{"cases", summary.cases},
          {"passed", summary.passed},
          {"timed", summary.timed},
          {"faster", summary.faster},
          {"geometric_mean_us", summary.geometric_mean_us},
          {"arithmetic_mean_us", summary.arithmetic_mean_us},
          {"geometric_mean_speedup", summary.geometric_mean_speedup},
          {"mean_speedup", summary.mean_speedup},
          {"mean_sol_score", summary.mean_sol_score}};
}

Json describe(const Evaluation& evaluation) {
  Json cases = Json::array();
  for (const CaseResult& result : evaluation.cases) cases.push_back(describe(result));
  const Task& task = evaluation.task;
  const DeviceProperties& device = evaluation.properties;
  const Protocol& protocol = evaluation.protocol;
  const Ceilings& ceilings = evaluation.ceilings;
  return {{"format", "nearlight-bench"},
          {"format_version", kReportVersion},
          {"nearlight_version", NEARLIGHT_HARNESS_VERSION},
          {"task",
           {{"name", task.name},
            {"description", task.description},
            {"cases", task.cases.size()},
            {"baseline", evaluation.baseline},
            {"published_by", unless_empty(task.published_by)}}},
          {"solution",
           {{"name", unless_empty(evaluation.solution.name)},
            {"language", unless_empty(evaluation.solution.language)}}},
          {"device",
           {{"id", to_string(evaluation.device)},
            {"name", device.name},
            {"compute_capability", device.compute_capability},
            {"multiprocessors", device.multiprocessors},
            {"last_level_cache_bytes", device.last_level_cache_bytes}}},
          {"protocol",
           {{"effort", protocol.effort},
            {"precision", task.precision()},
            {"checked_draws", protocol.checked_draws},
            {"warmup_calls", protocol.warmup_calls},
            {"timed_calls", protocol.timed_calls},
            {"seed", evaluation.seed},
            {"timer", evaluation.timer},
            {"timer_caveat", unless_empty(records::Scrubber()(evaluation.timer_caveat))}}},
          {"ceilings",
           {{"bytes_per_second", ceilings.bytes_per_second},
            {"flops_per_second", ceilings.flops_per_second},
            {"flops_dtype", flops_dtype_name(ceilings.flops_dtype)}}},
          {"summary", describe(summarize(evaluation.cases))},
          {"cases", cases}};
}

// A solution's message need not be UTF-8.
std::string text_of(const Json& document) {
  return document.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace

std::string to_json(const Evaluation& evaluation) { return text_of(describe(evaluation)); }

std::string to_json(std::span<const Evaluation> set, std::span<const FastShare> fast_p) {
  Json tasks = Json::array();
  for (const Evaluation& evaluation : set) tasks.push_back(describe(evaluation));
  Json document{{"format", "nearlight-set"}, {"format_version", kReportVersion}, {"tasks", tasks}};
  for (const auto& [p, share] : fast_p) document["fast_p"].push_back({{"p", p}, {"share", share}});
  return text_of(document);
}

}  // namespace nearlight::harness
