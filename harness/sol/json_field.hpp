#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "nearlight/error.hpp"
#include "record/json.hpp"

namespace nearlight::harness {

/// A value in a user's JSON file. Whatever is wrong with it is an InvalidArgument with its file, line and
/// keys.
class JsonField {
 public:
  /// `text` starts on this line of `file`.
  static JsonField parse(const std::filesystem::path& file, std::string text, std::size_t line = 1);

  [[noreturn]] void fail(const std::string& cause) const;

  /// The result of `action`, whose InvalidArgument is blamed on this field.
  template <typename Action>
  auto blame(Action action) const {  // NOLINT(*-nodiscard): the action may return nothing
    try {
      return action();
    } catch (const InvalidArgument& error) {
      fail(error.what());
    }
  }

  [[nodiscard]] const std::string& key() const { return keys_.back(); }
  [[nodiscard]] const records::Json& value() const { return *value_; }

  [[nodiscard]] const std::string& text() const { return as<std::string>("a string"); }
  [[nodiscard]] bool flag() const { return as<bool>("true or false"); }
  [[nodiscard]] double number() const { return as<double>("a number"); }
  [[nodiscard]] std::int64_t extent() const;
  [[nodiscard]] std::vector<JsonField> items() const;
  [[nodiscard]] std::vector<JsonField> entries() const;

  /// What is null counts as absent.
  [[nodiscard]] std::optional<JsonField> find(const std::string& key) const;
  [[nodiscard]] JsonField at(const std::string& key) const;

 private:
  struct Document {
    std::string file;
    std::string text;
    std::size_t first_line;
    records::Json root;
  };

  JsonField() = default;
  [[nodiscard]] JsonField member(const records::Json::Member& entry) const;

  template <typename Kind>
  [[nodiscard]] const Kind& as(const char* kind) const {
    if (const Kind* found = value_->as<Kind>()) return *found;
    fail(std::string("expected ") + kind);
  }

  std::shared_ptr<const Document> document_;
  const records::Json* value_ = nullptr;
  std::vector<std::string> keys_;
  std::vector<std::size_t> places_;  // among its container's values, at each level
};

}  // namespace nearlight::harness
