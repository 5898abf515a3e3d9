#include "bench.hpp"

#include <map>
#include <memory>

#include "evaluation.hpp"

namespace nearlight::cli {
namespace {

std::map<std::string, SuiteRegistration::Run>& suites() {
  static std::map<std::string, SuiteRegistration::Run> registered;
  return registered;
}

ExitCode bench(EvalOptions options) {
  options.trusted = true;
  if (options.set.size() == 1) {
    options.subject.task = options.bench.task = options.set.front();
    options.set.clear();
  }
  if (const auto suite = suites().find(options.bench.task); suite != suites().end()) {
    if (options.bench.record)
      throw InvalidArgument(suite->first + " has a protocol of its own, and makes no run record");
    if (options.bench.precision != "accurate" || options.bench.draws)
      throw InvalidArgument(suite->first + " has a protocol of its own, with no fast mode and no --draws");
    return suite->second(options.bench);
  }
  if (options.bench.markdown)
    throw InvalidArgument("only perf-issues writes --markdown; for a task, use --json");
  return evaluate(options);
}

Command bench_command() {
  const auto options = std::make_shared<EvalOptions>();
  Command command{
      .name = "bench",
      .help = "Check a task's own solution against its reference, then time it beside its baseline",
      .options = bench_flags(options->bench),
      .run = [options] { return bench(*options); }};
  command.options.push_back(
      {"task", "TASK", "One or more tasks: a name, such as convnext-backward, or a folder", &options->set});
  command.options.push_back({"--markdown", "FILE", "For perf-issues: also write its report to this file",
                             &options->bench.markdown});
  return command;
}

const Registration kBench(bench_command);

}  // namespace

SuiteRegistration::SuiteRegistration(const char* name, Run run) { suites()[name] = run; }

}  // namespace nearlight::cli
