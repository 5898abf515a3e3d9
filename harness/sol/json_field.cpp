#include "sol/json_field.hpp"

#include <algorithm>
#include <cmath>

namespace nearlight::harness {
namespace {

// Where in valid JSON the value starts that `places` leads to.
std::size_t offset_of(std::string_view text, const std::vector<std::size_t>& places) {
  std::vector<std::size_t> open;
  bool quoted = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (quoted) {
      quoted = letter != '"';
      if (letter == '\\') ++at;
      continue;
    }
    if (std::string_view(" \t\r\n").find(letter) != std::string_view::npos) continue;
    if (open == places) return at;
    quoted = letter == '"';
    if (letter == '{' || letter == '[') open.push_back(0);
    if (letter == '}' || letter == ']') open.pop_back();
    if (letter == ',') ++open.back();
  }
  return 0;
}

// How many lines lie before the one at which parsing stops for this cause.
std::size_t lines_before(std::string_view text, std::string_view cause) {
  const auto is_sound = [&](std::size_t length) {
    try {
      std::ignore = records::parse_json(text.substr(0, length));
    } catch (const InvalidArgument& error) {
      return error.what() != cause;
    }
    return true;
  };
  std::vector<std::size_t> line_ends;
  for (std::size_t at = 0; (at = text.find('\n', at)) != std::string_view::npos;) line_ends.push_back(++at);
  return static_cast<std::size_t>(std::ranges::partition_point(line_ends, is_sound) - line_ends.begin());
}

}  // namespace

JsonField JsonField::parse(const std::filesystem::path& file, std::string text, std::size_t line) {
  records::Json root;
  try {
    root = records::parse_json(text);
  } catch (const InvalidArgument& error) {
    // The parser counts lines from the start of `text`.
    std::string cause = error.what();
    constexpr std::string_view kAtLine = "parse error at line ";
    if (const std::size_t at = cause.find(kAtLine); at != std::string::npos) {
      line += std::stoul(cause.substr(at + kAtLine.size())) - 1;
      cause.erase(at, cause.find("column", at) - at);
    } else {
      line += lines_before(text, cause);
      if (cause.starts_with("duplicate key")) cause += " in the object that ends here";
    }
    throw InvalidArgument(file.string() + ":" + std::to_string(line) + ": " + cause);
  }
  JsonField field;
  field.document_ =
      std::make_shared<const Document>(Document{file.string(), std::move(text), line, std::move(root)});
  field.value_ = &field.document_->root;
  return field;
}

void JsonField::fail(const std::string& cause) const {
  const std::string_view before =
      std::string_view(document_->text).substr(0, offset_of(document_->text, places_));
  std::string path;
  for (const std::string& key : keys_) path += (path.empty() ? "" : ".") + key;
  const std::size_t line = document_->first_line + static_cast<std::size_t>(std::ranges::count(before, '\n'));
  throw InvalidArgument(document_->file + ":" + std::to_string(line) + ": " + path +
                        (path.empty() ? "" : ": ") + cause);
}

std::int64_t JsonField::extent() const {
  const double given = number();
  if (given < 0 || given >= 0x1p53 || given != std::floor(given))
    fail("expected a whole number from 0 to 2^53");
  return static_cast<std::int64_t>(given);
}

std::vector<JsonField> JsonField::items() const {
  std::vector<JsonField> found;
  for (const records::Json& item : as<records::Json::Array>("a list")) {
    JsonField& field = found.emplace_back(*this);
    field.value_ = &item;
    field.places_.push_back(found.size() - 1);
  }
  return found;
}

JsonField JsonField::member(const records::Json::Member& entry) const {
  JsonField field = *this;
  field.value_ = &entry.value;
  field.keys_.push_back(entry.key);
  field.places_.push_back(static_cast<std::size_t>(&entry - value_->as<records::Json::Object>()->data()));
  return field;
}

std::vector<JsonField> JsonField::entries() const {
  std::vector<JsonField> found;
  for (const auto& entry : as<records::Json::Object>("an object")) found.push_back(member(entry));
  return found;
}

std::optional<JsonField> JsonField::find(const std::string& key) const {
  for (const auto& entry : as<records::Json::Object>("an object")) {
    if (entry.key == key && !entry.value.is_null()) return member(entry);
  }
  return std::nullopt;
}

JsonField JsonField::at(const std::string& key) const {
  if (auto found = find(key)) return *found;
  fail("the key '" + key + "' is missing");
}

}  // namespace nearlight::harness
