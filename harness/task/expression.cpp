#include "task/expression.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <limits>

#include "nearlight/error.hpp"

namespace nearlight::harness {
namespace {

constexpr int kDeepestNesting = 32;

std::string shortened(std::string_view text) {
  constexpr std::size_t kLongest = 80;
  return std::string(text.substr(0, kLongest)) + (text.size() > kLongest ? "..." : "");
}

// NOLINTBEGIN(misc-no-recursion): kDeepestNesting bounds it.
class Parser {
 public:
  Parser(std::string_view text, const Axes& axes, Slash slash)
      : text_(text), rest_(text), axes_(&axes), slash_(slash) {}

  std::int64_t whole() {
    const std::int64_t value = sum(0);
    if (!rest_.empty()) fail("expected an operator at '" + shortened(rest_) + "'");
    return value;
  }

 private:
  [[noreturn]] void fail(const std::string& cause) const {
    throw InvalidArgument("in '" + shortened(text_) + "': " + cause);
  }

  void refuse_overflow(bool overflowed) const {
    if (overflowed) fail("the value does not fit 64 bits");
  }

  // Takes the next character if it is one of `symbols`; 0 otherwise.
  char take(std::string_view symbols) {
    while (!rest_.empty() && std::isspace(static_cast<unsigned char>(rest_.front())) != 0)
      rest_.remove_prefix(1);
    if (rest_.empty() || symbols.find(rest_.front()) == std::string_view::npos) return 0;
    const char symbol = rest_.front();
    rest_.remove_prefix(1);
    return symbol;
  }

  bool take_at_once(std::string_view symbol) {
    if (!rest_.starts_with(symbol)) return false;
    rest_.remove_prefix(symbol.size());
    return true;
  }

  std::int64_t sum(int depth) {
    std::int64_t value = product(depth);
    while (const char symbol = take("+-")) {
      const std::int64_t other = product(depth);
      refuse_overflow(symbol == '+' ? __builtin_add_overflow(value, other, &value)
                                    : __builtin_sub_overflow(value, other, &value));
    }
    return value;
  }

  std::int64_t product(int depth) {
    std::int64_t value = factor(depth);
    while (const char symbol = take("*/%")) {
      const bool exact = symbol == '/' && !take_at_once("/") && slash_ == Slash::must_be_exact;
      const std::int64_t other = factor(depth);
      if (symbol == '*') {
        refuse_overflow(__builtin_mul_overflow(value, other, &value));
        continue;
      }
      if (other == 0) fail("division by zero");
      refuse_overflow(other == -1 && value == std::numeric_limits<std::int64_t>::min());
      if (exact && value % other != 0)
        fail("'/' leaves a remainder, which is not supported; '//' rounds down");
      const bool rounded_up = value % other != 0 && (value < 0) != (other < 0);
      value =
          symbol == '/' ? (value / other) - (rounded_up ? 1 : 0) : (value % other) + (rounded_up ? other : 0);
    }
    return value;
  }

  std::int64_t factor(int depth) {
    if (depth > kDeepestNesting) fail("it nests too deeply");
    if (const char sign = take("+-")) {
      std::int64_t value = factor(depth + 1);
      refuse_overflow(sign == '-' && __builtin_sub_overflow(0, value, &value));
      return value;
    }
    const std::int64_t base = atom(depth);
    take("");
    return take_at_once("**") ? power(base, factor(depth + 1)) : base;
  }

  [[nodiscard]] std::int64_t power(std::int64_t base, std::int64_t exponent) const {
    if (exponent < 0) fail("a negative power is not a whole number");
    std::int64_t value = 1;
    // Any base but -1, 0 and 1 has overflowed by then, and for those only the exponent's parity counts.
    for (std::int64_t left = std::min<std::int64_t>(exponent, 64 + (exponent % 2)); left > 0; --left)
      refuse_overflow(__builtin_mul_overflow(value, base, &value));
    return value;
  }

  std::int64_t atom(int depth) {
    if (take("(") != 0) {
      const std::int64_t value = sum(depth + 1);
      if (take(")") == 0) fail("a bracket is not closed");
      return value;
    }
    std::size_t length = 0;
    while (length < rest_.size() &&
           (std::isalnum(static_cast<unsigned char>(rest_[length])) != 0 || rest_[length] == '_')) {
      ++length;
    }
    if (length == 0)
      fail("expected a number or an axis at " + (rest_.empty() ? "the end" : "'" + shortened(rest_) + "'"));
    const std::string word(rest_.substr(0, length));
    rest_.remove_prefix(length);
    if (const auto extent = extent_of(*axes_, word)) return *extent;

    std::int64_t value = 0;
    const auto [end, status] = std::from_chars(word.data(), word.data() + length, value);
    if (end != word.data() + length) fail("there is no axis '" + word + "' among " + describe(*axes_));
    refuse_overflow(status != std::errc{});
    return value;
  }

  std::string_view text_;
  std::string_view rest_;
  const Axes* axes_;
  Slash slash_;
};
// NOLINTEND(misc-no-recursion)

}  // namespace

std::optional<std::int64_t> extent_of(const Axes& axes, std::string_view name) {
  for (const Axis& axis : axes) {
    if (axis.name == name) return axis.extent;
  }
  return std::nullopt;
}

std::string describe(const Axes& axes) {
  std::string text;
  for (const Axis& axis : axes)
    text += (text.empty() ? "" : " ") + axis.name + "=" + std::to_string(axis.extent);
  return text;
}

std::int64_t evaluate_expression(std::string_view text, const Axes& axes, Slash slash) {
  return Parser(text, axes, slash).whole();
}

}  // namespace nearlight::harness
