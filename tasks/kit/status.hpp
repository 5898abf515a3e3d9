// Exceptions as the statuses of nearlight/task.h.
#pragma once

#include <cstdio>
#include <exception>

#include "nearlight/task.h"

namespace nearlight::kit {

/// It needs no <string>, which would take longer to compile than a whole task.
class Failure : public std::exception {
 public:
  /// `cause` must outlive it.
  explicit Failure(const char* cause) : cause_(cause) {}
  [[nodiscard]] const char* what() const noexcept override { return cause_; }

 private:
  const char* cause_;
};

template <typename Action>
int status_of(const nearlight_task_context& context, Action action) {
  try {
    action();
    return 0;
  } catch (const std::exception& error) {
    std::snprintf(context.message, context.message_bytes, "%s", error.what());
    return 1;
  }
}

}  // namespace nearlight::kit
