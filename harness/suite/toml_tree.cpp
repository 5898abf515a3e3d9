#include "suite/toml_tree.hpp"

#include <algorithm>
#include <sstream>

#include "nearlight/error.hpp"
#include "task/toml_field.hpp"

namespace nearlight::harness {
namespace {

class TreeBuilder {
 public:
  explicit TreeBuilder(std::string_view text)
      : text_(text), line_starts_{text.starts_with("\xEF\xBB\xBF") ? 3U : 0U} {
    for (std::size_t at = 0; at < text.size(); ++at) {
      if (text[at] == '\n') line_starts_.push_back(at + 1);
    }
  }

  [[nodiscard]] TomlNode build(const toml::node& node) const {
    TomlNode made{.kind = kind_of(node), .line = node.source().begin.line, .span = span_of(node.source())};
    if (const toml::table* table = node.as_table()) {
      made.is_inline = table->is_inline();
      for (const auto& [key, value] : *table) {
        TomlNode& child = made.children.emplace_back(build(value));
        child.key = key.str();
        child.key_span = span_of(key.source());
      }
      std::ranges::sort(made.children, {}, [](const TomlNode& child) { return child.span.begin; });
    } else if (const toml::array* list = node.as_array()) {
      for (const toml::node& item : *list) made.children.push_back(build(item));
    } else {
      made.text = node.is_string() ? node.as_string()->get()
                                   : text_.substr(made.span.begin, made.span.end - made.span.begin);
    }
    return made;
  }

 private:
  static TomlNode::Kind kind_of(const toml::node& node) {
    using Kind = TomlNode::Kind;
    if (node.is_table()) return Kind::table;
    if (node.is_array()) return Kind::list;
    if (node.is_string()) return Kind::text;
    if (node.is_number()) return node.is_integer() ? Kind::integer : Kind::number;
    return node.is_boolean() ? Kind::flag : Kind::time;
  }

  // Columns count characters, from 1.
  [[nodiscard]] std::size_t offset_of(toml::source_position position) const {
    if (position.line == 0 || position.line > line_starts_.size())
      return position.line == 0 ? 0 : text_.size();
    std::size_t at = line_starts_[position.line - 1];
    for (toml::source_index column = 1; column < position.column && at < text_.size(); ++column) {
      do ++at;
      while (at < text_.size() && (static_cast<unsigned char>(text_[at]) & 0xC0U) == 0x80U);
    }
    return at;
  }

  [[nodiscard]] TextSpan span_of(const toml::source_region& region) const {
    return {offset_of(region.begin), offset_of(region.end)};
  }

  std::string_view text_;
  std::vector<std::size_t> line_starts_;
};

}  // namespace

const TomlNode* TomlNode::find(std::string_view name) const {
  const auto found = std::ranges::find(children, name, &TomlNode::key);
  return found == children.end() ? nullptr : &*found;
}

TomlNode parse_toml_tree(std::string_view text, const std::string& file) {
  if (text.find('\0') != std::string_view::npos)
    throw InvalidArgument(file + ": is not UTF-8 text; save it as UTF-8");
  return TreeBuilder(text).build(parse_toml(text, file));
}

std::string toml_string(std::string_view text) {
  std::ostringstream stream;
  const toml::value<std::string> value(text);
  stream << toml::toml_formatter(value, toml::format_flags::allow_unicode_strings);
  return stream.str();
}

}  // namespace nearlight::harness
