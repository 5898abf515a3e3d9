// A subcommand describes its arguments as data, so that only main.cpp compiles CLI11's large header.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace nearlight::cli {

enum class ExitCode : std::uint8_t { passed = 0, check_failed = 1, bad_input = 2 };

struct Option {
  std::string name{};  ///< "--flag", or a bare word for a required positional argument
  std::string value_name{};
  std::string help{};
  /// A vector makes the option repeatable.
  std::variant<std::string*, std::optional<std::string>*, std::optional<std::uint32_t>*,
               std::vector<std::string>*>
      target{};
  std::vector<std::string> choices{};
};

struct Command {
  std::string name{};
  std::string help{};
  std::vector<Option> options{};
  std::function<ExitCode()> run{};  ///< owns the options' targets; whatever it throws is bad input
};

Command bench_command();

}  // namespace nearlight::cli
