#include <iostream>
#include <map>
#include <memory>
#include <random>

#include "bench.hpp"
#include "eval/evaluator.hpp"
#include "eval/score.hpp"
#include "eval/selection.hpp"
#include "report/json.hpp"
#include "report/output_file.hpp"
#include "report/table.hpp"
#include "task/catalog.hpp"

namespace nearlight::cli {
namespace {

std::map<std::string, SuiteRegistration::Run>& suites() {
  static std::map<std::string, SuiteRegistration::Run> registered;
  return registered;
}

std::vector<harness::Case> cases_for(const harness::Task& task, const BenchOptions& options, Device device) {
  if (!options.cases.empty()) return harness::select_cases(task, options.cases);
  if (options.coverage.value_or(device.is_cuda() ? "full" : "quick") == "full") return task.cases;
  std::vector<harness::Case> cases = harness::quick_cases(task);
  if (!options.coverage && cases.size() < task.cases.size()) {
    std::cerr << "On the CPU only the " << cases.size() << " small cases run; --coverage full runs all "
              << task.cases.size() << ".\n";
  }
  return cases;
}

void explain_fallback(const harness::DeviceChoice& choice) {
  if (choice.why_not_gpu.empty()) return;
  std::cerr << (machine_has_nvidia_gpu() ? "WARNING: THE GPU IS NOT USED. " : "")
            << "Using the CPU back end: " << choice.why_not_gpu << ".\n";
}

ExitCode bench(const BenchOptions& options) {
  if (const auto suite = suites().find(options.task); suite != suites().end()) return suite->second(options);
  const harness::Task task = harness::find_task(options.task, harness::installed_tasks());
  std::optional<harness::OutputFile> json;
  if (options.json) json.emplace(*options.json);
  const harness::DeviceChoice choice = harness::choose_device(options.device);
  const Device device = choice.device;
  explain_fallback(choice);
  const std::vector<harness::Case> cases = cases_for(task, options, device);
  const auto code = harness::TaskCode::load(task.folder, device);

  const DeviceScope scope(device);
  const Stream stream(device);
  const auto timer = harness::make_timer(device, stream.view());
  const bool standard = options.effort.value_or(device.is_cuda() ? "standard" : "scan") == "standard";
  const harness::Bench bench{.device = device,
                             .stream = stream.view(),
                             .timer = timer.get(),
                             .protocol = standard ? harness::kStandardEffort : harness::kScanEffort,
                             .ceilings = harness::measure_ceilings(device, stream.view(), *timer),
                             .seed = options.seed.value_or(std::random_device()())};
  harness::Evaluation evaluation = harness::begin_evaluation(task, bench);

  const harness::Table table(cases);
  std::cout << table.heading(evaluation) << std::flush;
  for (const harness::Case& spec : cases) {
    evaluation.cases.push_back(harness::evaluate_case(spec, code, bench));
    std::cout << table.row(evaluation.cases.back()) << std::flush;
  }
  std::cout << harness::Table::summary(evaluation) << std::flush;
  if (json) json->write(harness::to_json(evaluation));
  return harness::summarize(evaluation.cases).passed == cases.size() ? ExitCode::passed
                                                                     : ExitCode::check_failed;
}

Command bench_command() {
  const auto options = std::make_shared<BenchOptions>();
  return {
      .name = "bench",
      .help = "Check a task's solution against its reference, then time it beside its baseline",
      .options =
          {
              {"task", "TASK", "A task's name, such as convnext-backward, or its folder", &options->task},
              {"--device", "auto|cpu|cuda[:N]",
               "Where to run; auto, the default, takes the first GPU if it can", &options->device},
              {"--case", "N|AXES",
               "Only this case: its number, or axes as in B=8,H=28. Repeatable; overrides --coverage",
               &options->cases},
              {"--coverage",
               "quick|full",
               "The small cases (default on the CPU) or all (default on a GPU)",
               &options->coverage,
               {"quick", "full"}},
              {"--effort",
               "scan|standard",
               "1 draw and 3 timed calls (default on the CPU), or 10 and 50 (default on a GPU)",
               &options->effort,
               {"scan", "standard"}},
              {"--seed", "N", "Repeat the draws of an earlier run; the default is a fresh seed",
               &options->seed},
              {"--json", "FILE", "Also write the results, with every sample, to this file", &options->json},
          },
      .run = [options] { return bench(*options); }};
}

const Registration kBench(bench_command);

}  // namespace

SuiteRegistration::SuiteRegistration(const char* name, Run run) { suites()[name] = run; }

}  // namespace nearlight::cli
