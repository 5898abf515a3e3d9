#include "record/json.hpp"

#include <algorithm>

#include "nearlight/error.hpp"

namespace nearlight::records {
namespace {

// The bytes of the UTF-8 character that starts `text`, or 0 if none does (Unicode, table 3-7).
std::size_t character_bytes(std::string_view text) {
  const auto byte = [&](std::size_t at) -> unsigned {
    return at < text.size() ? static_cast<unsigned char>(text[at]) : 0U;
  };
  const unsigned lead = byte(0);
  if (lead < 0x80) return 1;
  if (lead < 0xC2 || lead > 0xF4) return 0;
  const unsigned lowest = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  const unsigned highest = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  if (byte(1) < lowest || byte(1) > highest) return 0;
  const std::size_t count = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  for (std::size_t at = 2; at < count; ++at) {
    if ((byte(at) & 0xC0U) != 0x80) return 0;
  }
  return count;
}

std::string as_unicode(std::string text) {
  if (std::ranges::all_of(text, [](unsigned char byte) { return byte < 0x80; })) return text;
  std::string mended;
  for (std::string_view rest = text; !rest.empty();) {
    const std::size_t bytes = character_bytes(rest);
    mended += bytes == 0 ? "\uFFFD" : rest.substr(0, bytes);
    rest.remove_prefix(std::max<std::size_t>(bytes, 1));
  }
  return mended;
}

template <typename Kind>
const Kind* of_kind(const Json* value, std::string_view path, const char* kind) {
  if (value == nullptr) return nullptr;
  if (const Kind* found = value->as<Kind>()) return found;
  throw InvalidArgument(std::string(path) + " must be " + kind);
}

}  // namespace

Json::Json(std::string text) : value_(as_unicode(std::move(text))) {}

Json Json::object(std::initializer_list<Member> members) {
  Json made = Object();
  for (const Member& member : members) made.set(member.key, member.value);
  return made;
}

void Json::set(std::string_view key, Json value) {
  if (value.is_null()) return;
  auto& members = std::get<Object>(value_);
  const auto older = std::ranges::find(members, key, &Member::key);
  if (older != members.end()) {
    older->value = std::move(value);
  } else {
    members.push_back({std::string(key), std::move(value)});
  }
}

const Json* Json::find(std::string_view path) const {
  const auto* members = as<Object>();
  if (members == nullptr) return nullptr;
  const std::size_t dot = path.find('.');
  const std::string_view key = path.substr(0, dot);
  for (const Member& member : *members) {
    if (member.key != key) continue;
    if (dot != std::string_view::npos) return member.value.find(path.substr(dot + 1));
    return member.value.is_null() ? nullptr : &member.value;
  }
  return nullptr;
}

Json* Json::find(std::string_view path) { return const_cast<Json*>(std::as_const(*this).find(path)); }

const Json& Json::at(std::string_view path) const {
  if (const Json* found = find(path)) return *found;
  throw InvalidArgument(std::string(path) + " is missing");
}

const std::string& Json::text(std::string_view path) const {
  return *of_kind<std::string>(&at(path), path, "a string");
}

std::string Json::text_or(std::string_view path, std::string_view otherwise) const {
  const auto* found = of_kind<std::string>(find(path), path, "a string");
  return found != nullptr ? *found : std::string(otherwise);
}

std::optional<double> Json::number(std::string_view path) const {
  const auto* found = of_kind<double>(find(path), path, "a number");
  return found != nullptr ? std::optional(*found) : std::nullopt;
}

const Json::Array& Json::items(std::string_view path) const {
  static const Array kNone;
  const auto* found = of_kind<Array>(find(path), path, "a list");
  return found != nullptr ? *found : kNone;
}

const Json::Object& Json::members(std::string_view path) const {
  static const Object kNone;
  const auto* found = of_kind<Object>(find(path), path, "an object");
  return found != nullptr ? *found : kNone;
}

Json unless_empty(std::string text) { return text.empty() ? Json() : Json(std::move(text)); }

}  // namespace nearlight::records
