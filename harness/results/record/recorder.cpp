#include "results/record/recorder.hpp"

#include <algorithm>

#include "base/scrub.hpp"
#include "nearlight/error.hpp"
#include "results/record/contract.hpp"
#include "results/record/environment.hpp"
#include "results/record/revision.hpp"
#include "task/catalog.hpp"

namespace nearlight::records {
namespace {

namespace fs = std::filesystem;
using harness::Evaluation;

Json protocol_spec(const Evaluation& evaluation) {
  const harness::Protocol& protocol = evaluation.protocol;
  const Json measurement =
      object_of({{"timer", token(evaluation.timer)},
                 {"compileIncluded", false},
                 {"setupIncluded", false},
                 {"warmupIterations", protocol.warmup_calls},
                 {"measuredIterations", protocol.timed_calls},
                 {"inputRegeneration", "every_call"},
                 {"outlierPolicy", "None is dropped; a case's time is the median of its calls."},
                 {"primaryStatistic", kPrimaryStatistic}});
  const std::string reference =
      "The task's own, on fresh draws: " + std::to_string(protocol.checked_draws) + " a case";
  const char* notes =
      "Before each call the inputs are drawn again at a new address, and the last-level cache is flushed. A "
      "suite's latency is the geometric mean of its cases.";
  return object_of({{"harness", object_of({{"name", "Nearlight"}, {"version", kProtocolVersion}})},
                    {"measurement", measurement},
                    {"correctness", object_of({{"reference", reference}, {"comparator", kComparator}})},
                    {"comparability", object_of({{"family", "nearlight_kernel"}, {"notes", notes}})}});
}

Json own_revision() {
  return object_of({{"version", std::string(NEARLIGHT_HARNESS_VERSION) + (kModified ? "+modified" : "")},
                    {"commit", unless_empty(kCommit)}});
}

// Nearlight's commit says nothing of a solution that was built in somebody's own folder.
bool is_nearlights_own(const Evaluation& evaluation) {
  return evaluation.solution.sources.empty() && evaluation.solution.name.empty() &&
         harness::is_installed(evaluation.task);
}

std::vector<harness::SourceFile> entry_first(const harness::SolutionInfo& solution) {
  std::vector<harness::SourceFile> sources = solution.sources;
  const std::string file = solution.entry.substr(0, solution.entry.find("::"));
  const auto entry = std::ranges::find(sources, file, &harness::SourceFile::path);
  if (entry != sources.end()) std::iter_swap(sources.begin(), entry);
  return sources;
}

// Libraries belong to the solution, not to the environment, so that Triton and CUDA C++ rank together.
Json build_of(const harness::SolutionInfo& solution) {
  if (solution.libraries.empty() && solution.flags.empty()) return {};
  Json libraries = JsonObject();
  for (const harness::LibraryVersion& library : solution.libraries)
    put(libraries, token(library.name), clipped(library.version, 200));
  const Json flags = unless_empty(clipped(Scrubber()(solution.flags), 1000));
  return JsonArray{object_of({{"name", "as-run"},
                              {"install", object_of({{"kind", "source"}, {"command", flags}})},
                              {"requirements", libraries}})};
}

Json implementation_spec(const Evaluation& evaluation, const Draft& draft) {
  const harness::SolutionInfo& solution = evaluation.solution;
  const bool ours = is_nearlights_own(evaluation);
  JsonArray dtypes;
  for (const char* side : {"inputs", "outputs"}) {
    for (const Json& argument : items_at(draft.operation, side)) {
      if (const Json* dtype = find_at(argument, "tensor.dtype")) dtypes.push_back(*dtype);
    }
  }
  std::string language = solution.language;
  if (ours) language = evaluation.device.is_cuda() ? "cuda" : "cpp";
  if (language == "cuda_cpp") language = "cuda";
  const std::size_t mark = solution.entry.rfind("::");
  const std::string symbol = mark == std::string::npos ? "" : clipped(solution.entry.substr(mark + 2), 200);
  Json spec = object_of(
      {{"projectRevision", ours ? own_revision() : JsonObject()},
       {"callable", object_of({{"language", language.empty() ? "unknown" : token(language)},
                               {"symbol", unless_empty(symbol)}})},
       {"support",
        object_of({{"hardwareArchitectures", JsonArray{value_at(draft.environment, "hardware.architecture")}},
                   {"dtypes", dtypes}})},
       {"licensing", object_of({{"declared", ours ? Json("Apache-2.0") : Json()}})}});
  put(spec, "buildVariants", build_of(solution));
  if (!solution.binary_sha256.empty())
    put(spec, "source", object_of({{"contentDigest", "sha256:" + solution.binary_sha256}}));
  return spec;
}

Json largest_error(const Evaluation& evaluation) {
  std::optional<double> largest;
  for (const harness::CaseResult& result : evaluation.cases) {
    for (const harness::ResultCheck& check : result.checks) {
      if (check.limit) continue;
      if (!std::isfinite(check.largest_error)) return {};
      largest = std::max(largest.value_or(0), check.largest_error);
    }
  }
  return largest;
}

Json results_of(const Evaluation& evaluation) {
  const harness::Ceilings& ceilings = evaluation.ceilings;
  Json measured = JsonObject();
  if (ceilings.bytes_per_second > 0) put(measured, "bytes_per_second", std::round(ceilings.bytes_per_second));
  if (ceilings.flops_per_second > 0) {
    put(measured, "flops_per_second", std::round(ceilings.flops_per_second));
    put(measured, "flops_dtype", flops_dtype_name(ceilings.flops_dtype));
  }
  return object_of({{"nearlight", own_revision()},
                    {"seed", std::to_string(evaluation.seed)},
                    {"task_cases", evaluation.task.cases.size()},
                    {"precision", evaluation.task.fast ? Json(evaluation.task.precision()) : Json()},
                    {"baseline", unless_empty(evaluation.baseline)},
                    {"timer_caveat", unless_empty(Scrubber()(evaluation.timer_caveat))},
                    {"ceilings", measured}});
}

std::string solution_name(const Evaluation& evaluation) {
  if (is_nearlights_own(evaluation)) return "Nearlight";
  const std::string name = fs::path(evaluation.solution.name).filename().string();
  return name.empty() ? "the task's own solution" : name;
}

}  // namespace

Json record_of(const Evaluation& evaluation) {
  if (evaluation.cases.empty()) throw Error("no case was run, so there is nothing to record");
  const std::vector<harness::SourceFile> sources = entry_first(evaluation.solution);
  // The order in which cases were asked for must not change the workload.
  std::vector<harness::CaseResult> cases = evaluation.cases;
  std::ranges::sort(cases, {}, [](const harness::CaseResult& result) { return result.spec.number; });
  const Operation operation = operation_of(evaluation.task, evaluation.computation);
  for (harness::CaseResult& result : cases) result.spec.axes = operation.axes.at(result.spec.number);
  Draft draft{
      .task = evaluation.task.title(),
      .description = evaluation.task.description,
      .solution = solution_name(evaluation),
      .operation = operation.spec,
      .correctness = correctness_object(cases, evaluation.task.fast),
      .protocol = protocol_spec(evaluation),
      .environment = environment_spec(evaluation.device, evaluation.properties),
      .run = object_of({{"observedAt", now_in_utc()},
                        {"correctness", object_of({{"comparator", kComparator},
                                                   {"maximumAbsoluteError", largest_error(evaluation)}})}}),
      .results = results_of(evaluation),
      .cases = cases,
      .sources = sources};
  draft.implementation = implementation_spec(evaluation, draft);
  return seal(std::move(draft));
}

}  // namespace nearlight::records
