// JSON as RFC 8785 sees it: every number is a finite double, every string is Unicode, no key comes twice.
// nlohmann/json parses it, in json_read.cpp alone.
#pragma once

#include <cmath>
#include <cstddef>
#include <filesystem>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

namespace nearlight::records {

template <typename Value>
struct Keyed {
  std::string key;
  Value value;
};

class Json {
 public:
  using Member = Keyed<Json>;
  using Array = std::vector<Json>;
  using Object = std::vector<Member>;  ///< in the order written

  Json() = default;
  Json(bool value) : value_(value) {}
  /// A number that is not finite becomes null.
  template <typename Number>
    requires std::is_arithmetic_v<Number>
  Json(Number number) {
    if (std::isfinite(static_cast<double>(number))) value_ = static_cast<double>(number);
  }
  /// Bytes that are not UTF-8 become U+FFFD.
  Json(std::string text);
  Json(std::string_view text) : Json(std::string(text)) {}
  Json(const char* text) : Json(std::string(text)) {}
  Json(Array items) : value_(std::move(items)) {}
  Json(Object members) : value_(std::move(members)) {}
  template <typename Value>
  Json(const std::optional<Value>& value) : Json(value ? Json(*value) : Json()) {}

  /// Members that are null are left out.
  static Json object(std::initializer_list<Member> members);
  void set(std::string_view key, Json value);

  /// The value, if it is a bool, a double, a std::string, an Array or an Object as asked.
  template <typename Kind>
  [[nodiscard]] const Kind* as() const {
    return std::get_if<Kind>(&value_);
  }
  template <typename Kind>
  [[nodiscard]] Kind* as() {
    return std::get_if<Kind>(&value_);
  }
  [[nodiscard]] bool is_null() const { return value_.index() == 0; }

  /// A path is keys joined by dots. What is absent or null is not found.
  [[nodiscard]] const Json* find(std::string_view path) const;
  [[nodiscard]] Json* find(std::string_view path);

  /// These throw InvalidArgument, naming the path, if the value is absent or of another kind.
  [[nodiscard]] const Json& at(std::string_view path) const;
  [[nodiscard]] const std::string& text(std::string_view path) const;

  /// These give nothing for a value that is absent, and throw for one of another kind.
  [[nodiscard]] std::string text_or(std::string_view path, std::string_view otherwise = {}) const;
  [[nodiscard]] std::optional<double> number(std::string_view path) const;
  [[nodiscard]] const Array& items(std::string_view path) const;
  [[nodiscard]] const Object& members(std::string_view path) const;

 private:
  std::variant<std::monostate, bool, double, std::string, Array, Object> value_;
};

/// The text, or null if it is empty.
Json unless_empty(std::string text);

inline constexpr std::size_t kLargestFile = std::size_t{64} << 20U;
inline constexpr std::size_t kDeepestNesting = 100;

/// These throw InvalidArgument with the cause, which leaves the file's name to the caller.
std::string read_text(const std::filesystem::path& path);
Json parse_json(std::string_view text);

/// RFC 8785's form: no spaces, keys in the order of their UTF-16 code units, numbers as in ECMAScript.
std::string canonical(const Json& value);
void append_canonical(const Json& value, std::string& text);

/// For people and for git: indented, with each short value or list of numbers on one line.
std::string pretty(const Json& value);

/// The order of keys in canonical JSON.
bool utf16_less(std::string_view a, std::string_view b);

}  // namespace nearlight::records
