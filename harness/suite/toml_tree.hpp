// A TOML file as plain data that knows where each part stands, so that the text can be edited in place.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace nearlight::harness {

/// Bytes of the file's text.
struct TextSpan {
  std::size_t begin = 0;
  std::size_t end = 0;
};

struct TomlNode {
  enum class Kind : std::uint8_t { table, list, text, integer, number, flag, time };

  Kind kind = Kind::table;
  std::string key{};
  std::string text{};  ///< a string's value, and any other single value as it is spelt
  bool is_inline = false;
  std::size_t line = 0;
  TextSpan key_span{};               ///< of a dotted key, the last part
  TextSpan span{};                   ///< of the value; a table that is not inline begins at its header
  std::vector<TomlNode> children{};  ///< in the file's order

  [[nodiscard]] const TomlNode* find(std::string_view name) const;
};

/// Throws InvalidArgument with the file, the line and the cause.
TomlNode parse_toml_tree(std::string_view text, const std::string& file);

/// `text` as a TOML string.
std::string toml_string(std::string_view text);

}  // namespace nearlight::harness
