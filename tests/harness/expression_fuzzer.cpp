// A libFuzzer target. Any text is evaluated or refused, and a value obeys the laws of arithmetic.
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <string>

#include "nearlight/error.hpp"
#include "task/expression.hpp"

namespace {

using nearlight::harness::Slash;

std::optional<std::int64_t> value_of(const std::string& text, Slash slash = Slash::rounds_down) {
  try {
    return nearlight::harness::evaluate_expression(text, {{"N", 7}, {"Z", 0}, {"M", INT64_MAX}}, slash);
  } catch (const nearlight::InvalidArgument&) {
    return std::nullopt;
  }
}

}  // namespace

/// Returns 0 for an expression and -1 for other text, which libFuzzer then leaves out of its corpus.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string text(data, data + size);
  const auto value = value_of(text);
  if (const auto exact = value_of(text, Slash::must_be_exact); exact && exact != value) std::abort();
  if (!value) return -1;
  if (value_of(" " + text + "\t") != value) std::abort();
  // The brackets may nest it too deeply, and the product may overflow.
  const auto again = value_of("(" + text + ") // N * N + (" + text + ") % N");
  if (again && again != value) std::abort();
  return 0;
}
