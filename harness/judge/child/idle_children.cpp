#include "judge/child/idle_children.hpp"

#include <fcntl.h>
#include <poll.h>

#include <algorithm>
#include <limits>
#include <list>

namespace nearlight::harness {
namespace {

constexpr std::size_t kMostIdle = 8;  // each holds a CUDA context

std::list<std::pair<std::string, Child>>& idle_children() {
  static std::list<std::pair<std::string, Child>> children;
  return children;
}

// An idle child says nothing, so whatever there is to read is its end.
bool has_gone(const Child& child) {
  pollfd watched{child.socket.get(), POLLIN, 0};
  return poll(&watched, 1, 0) != 0;
}

}  // namespace

void keep_idle(const std::string& kind, Child child) {
  for (const FileDescriptor& file : child.files)
    fallocate(file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, std::numeric_limits<off_t>::max());
  idle_children().emplace_front(kind, std::move(child));
  if (idle_children().size() > kMostIdle) idle_children().pop_back();
}

std::optional<Child> take_idle(const std::string& kind) {
  auto& children = idle_children();
  children.remove_if([](const auto& entry) { return has_gone(entry.second); });
  const auto found = std::ranges::find(children, kind, &std::pair<std::string, Child>::first);
  if (found == children.end()) return std::nullopt;
  Child child = std::move(found->second);
  children.erase(found);
  return child;
}

}  // namespace nearlight::harness
