#include <algorithm>
#include <iostream>
#include <random>

#include "bench.hpp"
#include "eval/selection.hpp"
#include "nearlight/error.hpp"
#include "perf_issues/suite.hpp"
#include "report/output_file.hpp"
#include "support/text.hpp"

namespace nearlight::cli {
namespace {

namespace fs = std::filesystem;
using perf_issues::Status;

/// A folder in the current one that no other run has.
fs::path new_folder(std::string instant) {
  instant = instant.substr(0, instant.find('.'));
  std::erase_if(instant, [](char letter) { return letter == '-' || letter == ':'; });
  for (int attempt = 1;; ++attempt) {
    fs::path folder = "perf-issues-" + instant + (attempt == 1 ? "" : "-" + std::to_string(attempt));
    std::error_code error;
    if (fs::create_directory(folder, error)) return folder;
    if (error && error != std::errc::file_exists) {
      throw InvalidArgument("cannot make " + folder.string() + ": " + error.message() +
                            "; --markdown and --json name other places");
    }
  }
}

perf_issues::Settings read_settings(const BenchOptions& options) {
  const harness::DeviceChoice choice = harness::choose_device(options.device);
  const bool standard = options.effort.value_or(choice.device.is_cuda() ? "standard" : "scan") == "standard";
  return {.device = choice.device,
          .why_not_gpu = choice.why_not_gpu,
          .selectors = options.cases,
          .coverage = options.cases.empty() ? options.coverage.value_or("full") : "chosen",
          .effort = standard ? perf_issues::kStandard : perf_issues::kScan,
          .seed = options.seed.value_or(std::random_device()())};
}

ExitCode run_perf_issues(const BenchOptions& options) {
  const perf_issues::Settings settings = read_settings(options);
  perf_issues::Run run = perf_issues::begin_run(settings);
  std::optional<std::string> markdown_path = options.markdown;
  std::optional<std::string> json_path = options.json;
  if (!markdown_path && !json_path) {
    const fs::path folder = new_folder(run.started);
    markdown_path = folder / "report.md";
    json_path = folder / "raw.json";
  }
  std::optional<harness::OutputFile> markdown;
  std::optional<harness::OutputFile> json;
  if (markdown_path) markdown.emplace(*markdown_path);
  if (json_path) json.emplace(*json_path);
  if (markdown && json &&
      fs::weakly_canonical(fs::absolute(*markdown_path)) == fs::weakly_canonical(fs::absolute(*json_path))) {
    throw InvalidArgument("--markdown and --json name the same file");
  }
  if (!settings.why_not_gpu.empty()) {
    std::cerr << (machine_has_nvidia_gpu() ? "WARNING: THE GPU IS NOT USED. " : "")
              << "Rows that need a GPU are unsupported: " << settings.why_not_gpu << ".\n";
  }

  const DeviceScope scope(settings.device);
  const Stream stream(settings.device);
  for (perf_issues::Row& row : run.rows) {
    if (row.status == Status::unselected) continue;
    execute(row, {settings.device, stream.view(), settings.seed}, settings.effort);
    std::cout << progress_line(row) << std::flush;
  }
  std::cout << '\n' << status_lines(run) << std::flush;

  const records::Json report = to_json(run);
  if (json) json->write(records::pretty(report));
  if (markdown) markdown->write(to_markdown(run, report));
  for (const auto& path : {markdown_path, json_path}) {
    if (path) std::cerr << "Wrote " << harness::printable(*path) << '\n';
  }
  const auto went_wrong = [](const perf_issues::Row& row) {
    return row.status == Status::failed || row.status == Status::missing;
  };
  return std::ranges::any_of(run.rows, went_wrong) ? ExitCode::check_failed : ExitCode::passed;
}

const SuiteRegistration kPerfIssues("perf-issues", run_perf_issues);

}  // namespace
}  // namespace nearlight::cli
