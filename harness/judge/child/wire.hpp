// What the judge and a child say to each other: a line of JSON for each request and each reply. Tensors
// travel through blocks of shared memory. Both ends are of one release, so nothing here is a public
// format.
#pragma once

#include <cstdint>
#include <exception>
#include <string>

#include "base/json.hpp"
#include "judge/timing/timer.hpp"
#include "task/task.hpp"

namespace nearlight::harness {

/// A child's descriptors: the socket, a file in memory for each block, and one for its journal.
inline constexpr int kChildSocket = 3;
enum Block : std::uint8_t { kDrawnBlock, kResultsBlock, kInputsBlock, kBlocks };
inline constexpr int kChildJournal = kChildSocket + 1 + kBlocks;

/// Of a call's timeline. A PyTorch reference may start thousands of kernels.
inline constexpr std::size_t kMostActivities = 256;

inline Json request_to(const char* action) { return object_of({{"do", action}}); }

Json to_wire(const ArgumentSpec& spec);
Json to_wire(const Specs& specs);
Json to_wire(const std::vector<Activity>& timeline);
Json to_wire(const std::exception& error);

Specs specs_from(const JsonArray& items);
std::vector<Activity> timeline_from(const Json& message);
Device device_from(const Json& message);

/// Throws the Failure that `message` carries, if any.
void throw_if_error(const Json& message);

bool is_set(const Json& message, std::string_view key);

/// Returns false if the other end has gone.
bool send_message(int socket, const Json& message);

/// Gathers a socket's bytes into messages.
class Inbox {
 public:
  /// Waits for some bytes. Returns false if the other end has gone.
  bool receive(int socket);

  /// Throws InvalidArgument for what is not a message.
  std::optional<Json> next();

 private:
  std::string pending_;
};

}  // namespace nearlight::harness
