#include "judge/child/wire.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cmath>
#include <cstdio>
#include <cstdlib>

#include "judge/eval/failure.hpp"

namespace nearlight::harness {
namespace {

constexpr std::size_t kLongestMessage = std::size_t{16} << 20U;
constexpr std::size_t kLongestName = 512;  // a kernel of PyTorch's may have kilobytes

Json to_wire(const Dims& dims) { return JsonArray(dims.begin(), dims.end()); }

Dims dims_from(const JsonArray& items) {
  std::vector<std::int64_t> values;
  for (const Json& item : items) {
    if (!item.is_number() || std::abs(item.get<double>()) > 0x1p53)
      throw InvalidArgument("an extent is not a number");
    values.push_back(item.get<std::int64_t>());
  }
  return Dims(values);
}

}  // namespace

Json to_wire(const ArgumentSpec& spec) {
  Json made = object_of({{"name", spec.name}, {"dtype", dtype_name(spec)}});
  if (spec.scalar) {
    // As text, since JSON has no infinities.
    std::array<char, 32> digits{};
    std::snprintf(digits.data(), digits.size(), "%.17g", *spec.scalar);
    put(made, "value", digits.data());
    return made;
  }
  put(made, "shape", to_wire(spec.shape));
  put(made, "strides", to_wire(spec.strides));
  if (spec.in_place) put(made, "in_place", true);
  return made;
}

Json to_wire(const Specs& specs) {
  JsonArray items;
  for (const ArgumentSpec& spec : specs) items.push_back(to_wire(spec));
  return items;
}

Specs specs_from(const JsonArray& items) {
  Specs specs;
  for (const Json& item : items) {
    ArgumentSpec& spec = specs.emplace_back(ArgumentSpec{.name = text_at(item, "name"),
                                                         .shape = dims_from(items_at(item, "shape")),
                                                         .strides = dims_from(items_at(item, "strides")),
                                                         .in_place = is_set(item, "in_place")});
    set_dtype(spec, text_at(item, "dtype"));
    if (find_at(item, "value") != nullptr) spec.scalar = std::strtod(text_at(item, "value").c_str(), nullptr);
  }
  return specs;
}

Json to_wire(const std::vector<Activity>& timeline) {
  JsonArray activities;
  for (const Activity& activity : timeline) {
    activities.push_back(object_of({{"name", activity.name.substr(0, kLongestName)},
                                    {"start", activity.start_us},
                                    {"end", activity.end_us}}));
  }
  return object_of({{"activities", activities}});
}

std::vector<Activity> timeline_from(const Json& message) {
  std::vector<Activity> timeline;
  for (const Json& item : items_at(message, "activities"))
    timeline.push_back(
        {text_at(item, "name"), number_at(item, "start").value_or(0), number_at(item, "end").value_or(0)});
  return timeline;
}

Device device_from(const Json& message) {
  const auto index = number_at(message, "gpu");
  return index ? Device::cuda(static_cast<int>(*index)) : Device::cpu();
}

Json to_wire(const std::exception& error) {
  return object_of({{"error", error.what()},
                    {"verdict", words_for(verdict_of(error)).json},
                    {"declined", dynamic_cast<const Declined*>(&error) != nullptr}});
}

void throw_if_error(const Json& message) {
  if (find_at(message, "error") == nullptr) return;
  if (is_set(message, "declined")) throw Declined(text_at(message, "error"));
  const std::string word = text_or(message, "verdict");
  const auto* known =
      std::ranges::find_if(kVerdictWords, [&](const VerdictWords& words) { return word == words.json; });
  // No word from a child is a pass.
  const bool is_failure = known != kVerdictWords.end() && known->verdict != Verdict::passed;
  throw Failure(is_failure ? known->verdict : Verdict::error, text_at(message, "error"));
}

bool is_set(const Json& message, std::string_view key) {
  const Json* value = find_at(message, key);
  return value != nullptr && value->is_boolean() && value->get<bool>();
}

bool send_message(int socket, const Json& message) {
  const std::string line = canonical(message) + '\n';
  for (std::string_view rest = line; !rest.empty();) {
    const ssize_t sent = send(socket, rest.data(), rest.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return false;
    rest.remove_prefix(static_cast<std::size_t>(std::max<ssize_t>(sent, 0)));
  }
  return true;
}

bool Inbox::receive(int socket) {
  std::array<char, 1U << 16U> block;  // NOLINT(*-member-init)
  const ssize_t count = recv(socket, block.data(), block.size(), 0);
  if (count > 0) pending_.append(block.data(), static_cast<std::size_t>(count));
  return count > 0 || (count < 0 && errno == EINTR);
}

std::optional<Json> Inbox::next() {
  const std::size_t end = pending_.find('\n');
  if (end == std::string::npos) {
    if (pending_.size() > kLongestMessage) throw InvalidArgument("a message is too long");
    return std::nullopt;
  }
  const std::string line = pending_.substr(0, end);
  pending_.erase(0, end + 1);
  return parse_json(line);
}

}  // namespace nearlight::harness
