#include "results/trace_file.hpp"

#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <fstream>
#include <limits>

#include "base/field.hpp"
#include "base/files.hpp"
#include "base/output_kind.hpp"
#include "base/scrub.hpp"

namespace nearlight::harness {
namespace {

constexpr std::size_t kLargestTraceMib = 1024;

std::string now() {
  const std::time_t seconds = std::time(nullptr);
  std::tm parts{};
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&seconds, &parts));
  return text.data();
}

// A stored input is found by its name too.
std::string without_folders(const std::string& workload) {
  Json parsed = parse_json(workload);
  Json* inputs = find_at(parsed, "inputs");
  if (inputs == nullptr || !inputs->is_object()) return workload;
  bool is_changed = false;
  for (Json& input : *inputs) {
    Json* path = find_at(input, "path");
    if (path == nullptr || !path->is_string() || !as_text(*path)->starts_with('/')) continue;
    *path = std::filesystem::path(*as_text(*path)).filename().string();
    is_changed = true;
  }
  return is_changed ? canonical(parsed) : workload;
}

std::string workload_of(const Case& spec) {
  if (!spec.workload.empty()) return without_folders(spec.workload);
  Json axes = JsonObject{};
  for (const Axis& axis : spec.axes) put(axes, axis.name, axis.extent);
  Json inputs = JsonObject{};
  for (const ArgumentSpec& input : spec.inputs)
    put(inputs, input.name,
        object_of({{"type", input.scalar ? "scalar" : "random"}, {"value", input.scalar}}));
  return canonical(
      object_of({{"axes", axes}, {"inputs", inputs}, {"uuid", "case-" + std::to_string(spec.number)}}));
}

Json correctness_of(const CaseResult& result) {
  if (result.verdict != Verdict::passed && result.verdict != Verdict::wrong) return {};
  ResultCheck worst;
  for (const ResultCheck& check : result.checks) {
    if (check.limit) continue;
    worst.largest_error = std::max(worst.largest_error, check.largest_error);
    worst.largest_relative = std::max(worst.largest_relative, check.largest_relative);
    worst.has_nan = worst.has_nan || check.has_nan;
    worst.has_inf = worst.has_inf || check.has_inf;
  }
  const auto shown = [&](double error) {
    return worst.has_nan || worst.has_inf ? 0 : std::min(error, std::numeric_limits<double>::max());
  };
  return object_of({{"max_absolute_error", shown(worst.largest_error)},
                    {"max_relative_error", shown(worst.largest_relative)},
                    {"has_nan", worst.has_nan},
                    {"has_inf", worst.has_inf && !worst.has_nan}});
}

// The format asks a pass for these, and spells what was not measured as 0.
Json performance_of(const CaseResult& result) {
  if (result.verdict != Verdict::passed) return {};
  const double us = result.timing ? result.timing->median_us : 0;
  const double baseline_us = result.baseline ? result.baseline->median_us : 0;
  return object_of({{"latency_ms", us / 1e3},
                    {"reference_latency_ms", baseline_us / 1e3},
                    {"speedup_factor", us > 0 ? baseline_us / us : 0}});
}

Json samples_of(const std::optional<Timing>& timing) {
  return timing ? Json(JsonArray(timing->samples_us.begin(), timing->samples_us.end())) : Json();
}

Json for_resuming(const Evaluation& evaluation, const CaseResult& result, const Provenance& provenance) {
  const records::Scrubber scrub;
  JsonArray warnings;
  for (const std::string& warning : result.warnings) warnings.emplace_back(scrub(warning));
  JsonArray checks;
  for (const ResultCheck& check : result.checks) {
    checks.push_back(object_of({{"name", check.name},
                                {"relative_l2", check.relative_l2},
                                {"largest_error", check.largest_error},
                                {"limit", check.limit},
                                {"failure", unless_empty(check.failure)}}));
  }
  return object_of({{"digest", provenance.digest},
                    {"files", provenance.files},
                    {"computation", unless_empty(evaluation.computation)},
                    {"record", unless_empty(provenance.record)},
                    {"seed", evaluation.seed},
                    {"timer", evaluation.timer},
                    {"message", unless_empty(scrub.lines(result.message))},
                    {"warnings", warnings},
                    {"disturbances", JsonArray(result.disturbances.begin(), result.disturbances.end())},
                    {"draws_passed", result.draws_passed},
                    {"results", checks},
                    {"flops", result.spec.flops},
                    {"workspace_bytes", result.workspace_bytes},
                    {"bound_us", result.bound_us},
                    {"samples_us", samples_of(result.timing)},
                    {"baseline_samples_us", samples_of(result.baseline)}});
}

std::optional<Timing> timing_from(const std::optional<Field>& field) {
  if (!field) return std::nullopt;
  std::vector<Sample> samples;
  for (const Field& item : field->items()) samples.push_back({item.number()});
  return field->blame([&] { return median_of(samples); });
}

CaseResult result_from(const Field& line, const Field& own) {
  const Field status = line.at("evaluation").at("status");
  const auto* words = std::ranges::find_if(
      kVerdictWords, [&](const VerdictWords& each) { return status.text() == each.trace; });
  if (words == kVerdictWords.end()) status.fail("unknown status");
  const auto text = [](const Field& in, const char* key) { return in.find(key) ? in.at(key).text() : ""; };
  CaseResult result{.verdict = words->verdict, .message = text(own, "message")};
  if (const auto warnings = own.find("warnings")) {
    for (const Field& item : warnings->items()) result.warnings.push_back(item.text());
  }
  if (const auto causes = own.find("disturbances")) {
    for (const Field& item : causes->items()) result.disturbances.push_back(item.text());
  }
  result.draws_passed = static_cast<int>(own.at("draws_passed").extent());
  result.spec.flops = static_cast<std::int64_t>(std::clamp(own.at("flops").number(), 0.0, 0x1p62));
  result.workspace_bytes = static_cast<std::size_t>(own.at("workspace_bytes").extent());
  result.bound_us = own.at("bound_us").number();
  result.timing = timing_from(own.find("samples_us"));
  result.baseline = timing_from(own.find("baseline_samples_us"));
  for (const Field& item : own.at("results").items()) {
    const auto number = [&](const char* key) {
      return item.find(key) ? item.at(key).number() : std::numeric_limits<double>::infinity();
    };
    result.checks.push_back({item.at("name").text(), number("relative_l2"), number("largest_error"),
                             text(item, "failure"),
                             item.find("limit") ? std::optional(number("limit")) : std::nullopt});
  }
  return result;
}

TracedResult traced_from(const Field& line, const Field& own) {
  Provenance provenance{.digest = own.at("digest").text()};
  if (const auto files = own.find("files")) provenance.files = files->value();
  if (const auto record = own.find("record")) provenance.record = record->text();
  return {result_from(line, own), static_cast<std::uint64_t>(own.at("seed").extent()), own.at("timer").text(),
          provenance};
}

// Shards may share a file.
class Lock {
 public:
  explicit Lock(const FileDescriptor& file) : file_(file.get()) { flock(file_, LOCK_EX); }
  ~Lock() { flock(file_, LOCK_UN); }
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;

 private:
  int file_;
};

}  // namespace

std::string trace_line(const Evaluation& evaluation, const CaseResult& result, const Provenance& provenance) {
  Json libraries = object_of({{"nearlight", NEARLIGHT_HARNESS_VERSION}});
  for (const LibraryVersion& library : evaluation.solution.libraries)
    put(libraries, library.name, library.version);
  std::string log = result.message.empty() ? "" : result.message + "\n";
  for (const std::string& warning : result.warnings) log += "warning: " + warning + "\n";
  for (const std::string& cause : result.disturbances) log += "disturbed: " + cause + "\n";
  const Json verdict =
      JsonObject{{"status", words_for(result.verdict).trace},
                 {"environment", object_of({{"hardware", evaluation.properties.name}, {"libs", libraries}})},
                 {"timestamp", now()},
                 {"log", records::Scrubber().lines(log + result.log)},
                 {"correctness", correctness_of(result)},
                 {"performance", performance_of(result)}};
  const std::string& solution = evaluation.solution.name;
  return std::string(kTraceLineStart) + canonical(Json(evaluation.task.title())) + R"(,"workload":)" +
         workload_of(result.spec) + R"(,"solution":)" +
         canonical(Json(solution.empty() ? "the task's own" : solution)) + R"(,"evaluation":)" +
         canonical(verdict) + R"(,"nearlight":)" + canonical(for_resuming(evaluation, result, provenance)) +
         "}\n";
}

TraceFile::TraceFile(Output output, bool resume) : output_(std::move(output)) {
  if (resume && !file().is_stream() && contents_of(file().place()).kind == OutputKind::trace) read_earlier();
}

void TraceFile::read_earlier() {
  open_ = file().open_at_end();
  const Lock lock(open_);
  const std::string text = read_text_file(file().name(), kLargestTraceMib);
  const std::string_view unended = std::string_view(text).substr(text.rfind('\n') + 1);
  const std::size_t whole = text.size() - (is_cut_short(unended) ? unended.size() : 0);
  for_each_json_line(std::string_view(text).substr(0, whole), [&](std::string_view line, std::size_t number) {
    const Field parsed = Field::from_json(file().name(), line, number);
    std::ignore = parsed.at("definition");
    if (const auto own = parsed.find("nearlight"))
      earlier_.emplace(own->at("digest").text(), traced_from(parsed, *own));
  });
}

std::vector<TracedResult> TraceFile::earlier(const Case& spec, const std::string& digest) const {
  std::vector<TracedResult> found;
  for (auto [entry, end] = earlier_.equal_range(digest); entry != end; ++entry) {
    CaseResult& result = found.emplace_back(entry->second).result;
    result.spec = spec;
    result.spec.flops = entry->second.result.spec.flops;
  }
  return found;
}

bool TraceFile::can_be_shared() const {
  if (file().is_stream()) return false;
  const OutputKind held = contents_of(file().place()).kind;
  return held == OutputKind::nothing || held == OutputKind::trace;
}

// Another shard may have been killed in the middle of a line at any time.
void TraceFile::mend_last_line() {
  std::ifstream stream(file().place(), std::ios::binary);
  if (!stream.seekg(-1, std::ios::end) || stream.get() == '\n') return;
  const std::string text = read_text_file(file().place(), kLargestTraceMib);
  const std::string last_line = text.substr(text.rfind('\n') + 1);
  if (!is_cut_short(last_line)) return file().append(open_, "\n");
  std::filesystem::resize_file(file().place(), std::filesystem::file_size(file().place()) - last_line.size());
}

void TraceFile::append(const std::string& line) {
  if (open_.get() < 0) {
    const OutputKind held = file().is_stream() ? OutputKind::nothing : contents_of(file().place()).kind;
    if (held != OutputKind::nothing && held != OutputKind::trace) output_.write("");
    open_ = file().open_at_end();
  }
  const Lock lock(open_);
  if (!file().is_stream()) mend_last_line();
  file().append(open_, line);
}

}  // namespace nearlight::harness
