#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace nearlight::harness {

struct Axis {
  std::string name;
  std::int64_t extent = 0;
};
using Axes = std::vector<Axis>;

std::optional<std::int64_t> extent_of(const Axes& axes, std::string_view name);

/// "B=8 H=28 W=28".
std::string describe(const Axes& axes);

/// What `/` does with a remainder. `//` always rounds down.
enum class Slash : std::uint8_t { rounds_down, must_be_exact };

/// Evaluates whole numbers and axis names joined by + - * / // % ** and brackets, with Python's precedence.
/// Throws InvalidArgument for bad syntax, an unknown axis, a division by zero or an overflow.
std::int64_t evaluate_expression(std::string_view text, const Axes& axes, Slash slash = Slash::rounds_down);

}  // namespace nearlight::harness
