#pragma once

#include <fmt/format.h>
#include <toml++/toml.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "nearlight/error.hpp"

namespace nearlight::harness {

/// Throws InvalidArgument with the file, the line and the cause.
toml::table parse_toml(std::string_view text, const std::string& file);

/// A value in a TOML file. Whatever is wrong with it is reported with its file, line and key.
class TomlField {
 public:
  TomlField(const toml::node& node, std::string key) : node_(&node), key_(std::move(key)) {}

  [[noreturn]] void fail(std::string_view cause) const {
    const toml::source_region& at = node_->source();
    throw InvalidArgument(fmt::format("{}:{}: {}{}{}", at.path ? *at.path : "task.toml",
                                      std::max<toml::source_index>(at.begin.line, 1), key_,
                                      key_.empty() ? "" : ": ", cause));
  }

  /// The result of `action`, whose InvalidArgument is blamed on this field.
  template <typename Action>
  [[nodiscard]] auto blame(Action action) const {
    try {
      return action();
    } catch (const InvalidArgument& error) {
      fail(error.what());
    }
  }

  [[nodiscard]] const std::string& key() const { return key_; }
  [[nodiscard]] bool is_text() const { return node_->is_string(); }
  [[nodiscard]] bool is_list() const { return node_->is_array(); }

  [[nodiscard]] std::string text() const { return exactly<std::string>("a string"); }
  [[nodiscard]] bool flag() const { return exactly<bool>("true or false"); }
  [[nodiscard]] std::int64_t integer() const { return exactly<std::int64_t>("a whole number"); }
  [[nodiscard]] double number() const {
    const double value = node_->is_integer() ? static_cast<double>(integer()) : exactly<double>("a number");
    if (!std::isfinite(value)) fail("expected a finite number");
    return value;
  }

  [[nodiscard]] std::optional<TomlField> find(std::string_view key) const {
    const toml::node* found = table().get(key);
    if (found == nullptr) return std::nullopt;
    return TomlField(*found, std::string(key));
  }

  [[nodiscard]] TomlField at(std::string_view key) const {
    if (auto found = find(key)) return *found;
    fail(fmt::format("the key '{}' is missing", key));
  }

  /// A table's values, in the file's order.
  [[nodiscard]] std::vector<TomlField> entries() const {
    std::vector<TomlField> found;
    for (const auto& [key, value] : table()) found.emplace_back(value, std::string(key.str()));
    std::sort(found.begin(), found.end(), [](const TomlField& a, const TomlField& b) {
      return a.node_->source().begin < b.node_->source().begin;
    });
    return found;
  }

  [[nodiscard]] std::vector<TomlField> items() const {
    if (!is_list()) fail("expected an array");
    std::vector<TomlField> found;
    for (const toml::node& item : *node_->as_array()) found.emplace_back(item, key_);
    return found;
  }

  /// A misspelt key would otherwise be dropped in silence, and with it perhaps a gate.
  void allow_only(std::initializer_list<std::string_view> keys) const {
    for (const TomlField& entry : entries()) {
      if (std::find(keys.begin(), keys.end(), entry.key()) == keys.end()) {
        entry.fail(fmt::format("unknown key; expected one of {}", fmt::join(keys, ", ")));
      }
    }
  }

 private:
  [[nodiscard]] const toml::table& table() const {
    if (!node_->is_table()) fail("expected a table");
    return *node_->as_table();
  }

  template <typename Value>
  [[nodiscard]] Value exactly(std::string_view kind) const {
    if (const auto value = node_->value_exact<Value>()) return *value;
    fail(fmt::format("expected {}", kind));
  }

  const toml::node* node_;
  std::string key_;
};

}  // namespace nearlight::harness
