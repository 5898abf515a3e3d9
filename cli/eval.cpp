#include <memory>

#include "evaluation.hpp"

namespace nearlight::cli {
namespace {

Command eval_command() {
  const auto options = std::make_shared<EvalOptions>();
  std::vector<Option> flags = subject_flags(options->subject);
  flags.front().help += "; or a folder of them";
  for (const Option& flag : bench_flags(options->bench)) flags.push_back(flag);
  for (const Option& flag : run_flags(*options)) flags.push_back(flag);
  return {.name = "eval",
          .help = "Build anybody's solution to a task, check it in a child process, and time it",
          .options = flags,
          .run = [options] { return evaluate(*options); }};
}

const Registration kEval(eval_command);

}  // namespace
}  // namespace nearlight::cli
