#include "sol/trace_file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <ctime>
#include <limits>

#include "report/output_file.hpp"
#include "sol/json_field.hpp"
#include "support/files.hpp"

namespace nearlight::harness {
namespace {

using records::Json;

constexpr std::size_t kLargestTraceMib = 1024;
constexpr std::string_view kLineStart = R"({"definition":)";

std::string now() {
  const std::time_t seconds = std::time(nullptr);
  std::tm parts{};
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&seconds, &parts));
  return text.data();
}

std::string workload_of(const Case& spec) {
  if (!spec.workload.empty()) return spec.workload;
  Json axes = Json::Object{};
  for (const Axis& axis : spec.axes) axes.set(axis.name, axis.extent);
  Json inputs = Json::Object{};
  for (const ArgumentSpec& input : spec.inputs)
    inputs.set(input.name,
               Json::object({{"type", input.scalar ? "scalar" : "random"}, {"value", input.scalar}}));
  return canonical(
      Json::object({{"axes", axes}, {"inputs", inputs}, {"uuid", "case-" + std::to_string(spec.number)}}));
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
  return Json::object({{"max_absolute_error", shown(worst.largest_error)},
                       {"max_relative_error", shown(worst.largest_relative)},
                       {"has_nan", worst.has_nan},
                       {"has_inf", worst.has_inf && !worst.has_nan}});
}

// The format asks a pass for these, and spells what was not measured as 0.
Json performance_of(const CaseResult& result) {
  if (result.verdict != Verdict::passed) return {};
  const double us = result.timing ? result.timing->median_us : 0;
  const double baseline_us = result.baseline ? result.baseline->median_us : 0;
  return Json::object({{"latency_ms", us / 1e3},
                       {"reference_latency_ms", baseline_us / 1e3},
                       {"speedup_factor", us > 0 ? baseline_us / us : 0}});
}

Json samples_of(const std::optional<Timing>& timing) {
  return timing ? Json(Json::Array(timing->samples_us.begin(), timing->samples_us.end())) : Json();
}

Json for_resuming(const Evaluation& evaluation, const CaseResult& result, const std::string& digest) {
  Json::Array checks;
  for (const ResultCheck& check : result.checks) {
    checks.push_back(Json::object({{"name", check.name},
                                   {"relative_l2", check.relative_l2},
                                   {"largest_error", check.largest_error},
                                   {"limit", check.limit},
                                   {"failure", records::unless_empty(check.failure)}}));
  }
  return Json::object({{"digest", digest},
                       {"seed", evaluation.seed},
                       {"timer", evaluation.timer},
                       {"message", records::unless_empty(result.message)},
                       {"warnings", Json::Array(result.warnings.begin(), result.warnings.end())},
                       {"draws_passed", result.draws_passed},
                       {"results", checks},
                       {"flops", result.spec.flops},
                       {"workspace_bytes", result.workspace_bytes},
                       {"bound_us", result.bound_us},
                       {"samples_us", samples_of(result.timing)},
                       {"baseline_samples_us", samples_of(result.baseline)}});
}

std::optional<Timing> timing_from(const std::optional<JsonField>& field) {
  if (!field) return std::nullopt;
  std::vector<Sample> samples;
  for (const JsonField& item : field->items()) samples.push_back({item.number()});
  return field->blame([&] { return median_of(samples); });
}

CaseResult result_from(const JsonField& line, const JsonField& own) {
  const JsonField status = line.at("evaluation").at("status");
  const auto* words = std::ranges::find_if(
      kVerdictWords, [&](const VerdictWords& each) { return status.text() == each.trace; });
  if (words == kVerdictWords.end()) status.fail("unknown status");
  const auto text = [](const JsonField& in, const char* key) {
    return in.find(key) ? in.at(key).text() : "";
  };
  CaseResult result{.verdict = words->verdict, .message = text(own, "message")};
  if (const auto warnings = own.find("warnings")) {
    for (const JsonField& item : warnings->items()) result.warnings.push_back(item.text());
  }
  result.draws_passed = static_cast<int>(own.at("draws_passed").extent());
  result.spec.flops = static_cast<std::int64_t>(std::clamp(own.at("flops").number(), 0.0, 0x1p62));
  result.workspace_bytes = static_cast<std::size_t>(own.at("workspace_bytes").extent());
  result.bound_us = own.at("bound_us").number();
  result.timing = timing_from(own.find("samples_us"));
  result.baseline = timing_from(own.find("baseline_samples_us"));
  for (const JsonField& item : own.at("results").items()) {
    const auto number = [&](const char* key) {
      return item.find(key) ? item.at(key).number() : std::numeric_limits<double>::infinity();
    };
    result.checks.push_back({item.at("name").text(), number("relative_l2"), number("largest_error"),
                             text(item, "failure"),
                             item.find("limit") ? std::optional(number("limit")) : std::nullopt});
  }
  return result;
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

std::string trace_line(const Evaluation& evaluation, const CaseResult& result, const std::string& digest) {
  Json libraries = Json::object({{"nearlight", NEARLIGHT_HARNESS_VERSION}});
  for (const LibraryVersion& library : evaluation.solution.libraries)
    libraries.set(library.name, library.version);
  std::string log = result.message.empty() ? "" : result.message + "\n";
  for (const std::string& warning : result.warnings) log += "warning: " + warning + "\n";
  const Json verdict = Json::Object{
      {"status", words_for(result.verdict).trace},
      {"environment", Json::object({{"hardware", evaluation.properties.name}, {"libs", libraries}})},
      {"timestamp", now()},
      {"log", log + result.log},
      {"correctness", correctness_of(result)},
      {"performance", performance_of(result)}};
  const std::string& solution = evaluation.solution.name;
  return std::string(kLineStart) + canonical(Json(evaluation.task.title())) + R"(,"workload":)" +
         workload_of(result.spec) + R"(,"solution":)" +
         canonical(Json(solution.empty() ? "the task's own" : solution)) + R"(,"evaluation":)" +
         canonical(verdict) + R"(,"nearlight":)" + canonical(for_resuming(evaluation, result, digest)) +
         "}\n";
}

TraceFile::TraceFile(const std::filesystem::path& path, bool resume) : path_(path), keeps_lines_(resume) {
  const OutputFile writable(path);
  if (resume && std::filesystem::is_regular_file(path)) read_earlier();
}

void TraceFile::read_earlier() {
  file_ = FileDescriptor(open(path_.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC), path_.c_str());
  const Lock lock(file_);
  const std::string text = read_text_file(path_, kLargestTraceMib);
  std::size_t number = 0;
  for (std::size_t start = 0; start < text.size();) {
    const std::size_t end = std::min(text.find('\n', start), text.size());
    const std::string line = text.substr(start, end - start);
    start = end + 1;
    ++number;
    if (line.find_first_not_of(" \t\r") == std::string::npos) continue;
    std::optional<JsonField> parsed;
    try {
      parsed = JsonField::parse(path_, line, number);
    } catch (const InvalidArgument&) {
      // A run that was killed as it wrote left the start of a line, and that case runs again.
      const bool is_one_start = kLineStart.starts_with(line.substr(0, kLineStart.size())) &&
                                line.find(kLineStart, 1) == std::string::npos;
      if (end < text.size() || !is_one_start) throw;
      std::filesystem::resize_file(path_, std::filesystem::file_size(path_) - line.size());
      return;
    }
    std::ignore = parsed->at("definition");
    if (const auto own = parsed->find("nearlight"))
      earlier_[own->at("digest").text()] = {result_from(*parsed, *own),
                                            static_cast<std::uint64_t>(own->at("seed").extent()),
                                            own->at("timer").text()};
  }
  if (!text.empty() && !text.ends_with('\n')) append("\n");
}

std::optional<TracedResult> TraceFile::earlier(const Case& spec, const std::string& digest) const {
  const auto found = earlier_.find(digest);
  if (found == earlier_.end()) return std::nullopt;
  TracedResult traced = found->second;
  traced.result.spec = spec;
  traced.result.spec.flops = found->second.result.spec.flops;
  return traced;
}

void TraceFile::append(const std::string& line) {
  const std::string action = "cannot write '" + path_.string() + "'";
  if (file_.get() < 0) {
    const int flags = O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | (keeps_lines_ ? 0 : O_TRUNC);
    file_ = FileDescriptor(open(path_.c_str(), flags, 0666), action.c_str());
  }
  const Lock lock(file_);
  for (std::string_view rest = line; !rest.empty();) {
    const ssize_t written = write(file_.get(), rest.data(), rest.size());
    if (written < 0 && errno != EINTR) throw Error(action + ": " + std::strerror(errno));
    rest.remove_prefix(static_cast<std::size_t>(std::max<ssize_t>(written, 0)));
  }
  // A pipe has nothing to sync, and says so with EINVAL.
  if (fdatasync(file_.get()) != 0 && errno != EINVAL) throw Error(action + ": " + std::strerror(errno));
}

}  // namespace nearlight::harness
