#include "task/toml_field.hpp"

namespace nearlight::harness {
namespace {

// Just behind the string that opens at `at`.
std::size_t end_of_string(std::string_view text, std::size_t at) {
  const char quote = text[at];
  const bool is_long = text.substr(at).starts_with(std::string(3, quote));
  const std::string fence(is_long ? 3 : 1, quote);
  at += fence.size();
  while (at < text.size() && !text.substr(at).starts_with(fence))
    at += quote == '"' && text[at] == '\\' ? 2 : 1;
  return is_long ? text.find_first_not_of(quote, at) : at + 1;
}

// The parser bounds the nesting of values, but would overflow its stack on a key of endless parts.
void refuse_deep_keys(std::string_view text, const std::string& file) {
  constexpr int kMostParts = 256;
  int parts = 1;
  std::vector<int> enclosing{parts};  // a key in an inline table continues that table's own
  for (std::size_t at = 0; at < text.size();) {
    const char letter = text[at];
    if (letter == '{' || letter == '[') enclosing.push_back(parts);
    if ((letter == '}' || letter == ']') && enclosing.size() > 1) enclosing.pop_back();
    if (letter == '\n' || letter == ',') parts = enclosing.back();
    if (letter == '.' && ++parts > kMostParts) {
      throw InvalidArgument(fmt::format("{}:{}: keys nest over {} deep", file,
                                        std::ranges::count(text.substr(0, at), '\n') + 1, kMostParts));
    }
    if (letter == '"' || letter == '\'') {
      at = end_of_string(text, at);
    } else {
      at = letter == '#' ? text.find('\n', at) : at + 1;
    }
  }
}

}  // namespace

toml::table parse_toml(std::string_view text, const std::string& file) {
  refuse_deep_keys(text, file);
  try {
    return toml::parse(text, file);
  } catch (const toml::parse_error& cause) {
    throw InvalidArgument(fmt::format("{}:{}: {}", file, cause.source().begin.line, cause.description()));
  }
}

}  // namespace nearlight::harness
