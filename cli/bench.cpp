#include "bench.hpp"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <memory>

#include "base/files.hpp"
#include "evaluation.hpp"
#include "task/catalog.hpp"

namespace nearlight::cli {
namespace {

[[noreturn]] void become_perf_issues(const BenchOptions& options) {
  if (options.record) throw InvalidArgument("perf-issues has a protocol of its own, and makes no run record");
  if (options.precision != "accurate" || options.draws)
    throw InvalidArgument("perf-issues has a protocol of its own, with no fast mode and no --draws");
  if (options.with_peers || options.without_peers)
    throw InvalidArgument("perf-issues has a protocol of its own, with no choice of peers");
  std::vector<std::string> words{harness::installation() / "lib/nearlight-perf-issues",
                                 "device=" + options.device};
  if (!std::filesystem::exists(words.front())) throw Error("perf-issues is not built; `make build` adds it");
  for (const std::string& selector : options.cases) words.push_back("case=" + selector);
  if (options.coverage) words.push_back("coverage=" + *options.coverage);
  if (options.effort) words.push_back("effort=" + *options.effort);
  if (options.seed) words.push_back("seed=" + std::to_string(*options.seed));
  if (options.json) words.push_back("json=" + *options.json);
  if (options.markdown) words.push_back("markdown=" + *options.markdown);
  if (options.force) words.emplace_back("force=");
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  execv(arguments.front(), arguments.data());
  throw Error("cannot start " + words.front() + ": " + std::strerror(errno));
}

ExitCode bench(EvalOptions options) {
  options.trusted = true;
  if (options.set.size() == 1) {
    const auto [name, precision] = name_and_precision(options.set.front(), options.bench.precision);
    options.subject.task = options.bench.task = name == "all" ? harness::installed_tasks().string() : name;
    options.bench.precision = precision;
    options.set.clear();
  }
  if (options.bench.task == "perf-issues") {
    if (options.trace || options.resume || options.shard || options.jobs || options.prepare)
      throw InvalidArgument("perf-issues has a protocol of its own, with no trace, shards or jobs");
    become_perf_issues(options.bench);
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
  for (const Option& flag : run_flags(*options)) command.options.push_back(flag);
  command.options.push_back({"task", "TASK",
                             "One or more tasks: a name, such as convnext-backward, or a folder; or all",
                             &options->set});
  command.options.push_back({"--markdown", "FILE", "For perf-issues: also write its report to this file",
                             &options->bench.markdown});
  return command;
}

const Registration kBench(bench_command);

}  // namespace
}  // namespace nearlight::cli
