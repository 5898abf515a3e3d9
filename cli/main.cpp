#include <CLI/CLI.hpp>
#include <exception>
#include <iostream>

#include "command.hpp"
#include "nearlight/runtime.hpp"
#include "support/text.hpp"

namespace nearlight::cli {
namespace {

void add_option(CLI::App& to, const Option& option) {
  CLI::Option* added = std::visit(
      [&](auto* target) { return to.add_option(option.name, *target, option.help); }, option.target);
  added->type_name(option.value_name)->allow_extra_args(false)->required(!option.name.starts_with('-'));
  if (!option.choices.empty()) added->check(CLI::IsMember(option.choices).description(""));
}

ExitCode refuse(const std::string& cause) {
  std::cerr << "nearlight: " << harness::printable(cause) << '\n';
  return ExitCode::bad_input;
}

ExitCode run(int argc, char** argv) {
  CLI::App app("CUDA kernels near the hardware's speed of light, and the tool that proves it.", "nearlight");
  app.set_version_flag("--version", std::string("nearlight " NEARLIGHT_HARNESS_VERSION) +
                                        (built_with_cuda() ? " (CPU and CUDA)" : " (CPU only)"));
  app.footer("Exit codes: 0 all passed; 1 a check failed; 2 bad usage or input, or no such device.");
  app.require_subcommand(0, 1);
  const std::vector<Command> commands{bench_command()};
  for (const Command& command : commands) {
    CLI::App* subcommand = app.add_subcommand(command.name, command.help);
    for (const Option& option : command.options) add_option(*subcommand, option);
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return ExitCode::passed;
  } catch (const CLI::ParseError& error) {
    return refuse(std::string(error.what()) + " (see --help)");
  }
  for (const Command& command : commands) {
    if (app.got_subcommand(command.name)) return command.run();
  }
  std::cerr << app.help();
  return ExitCode::bad_input;
}

}  // namespace
}  // namespace nearlight::cli

int main(int argc, char** argv) {
  try {
    return static_cast<int>(nearlight::cli::run(argc, argv));
  } catch (const std::exception& error) {
    return static_cast<int>(nearlight::cli::refuse(error.what()));
  }
}
