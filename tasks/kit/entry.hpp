// Between nearlight/task.h and C++: tensors as views, and exceptions as statuses.
#pragma once

#include <cstdio>
#include <exception>
#include <span>
#include <string>

#include "nearlight/error.hpp"
#include "nearlight/task.h"
#include "nearlight/tensor.hpp"

namespace nearlight::kit {

/// Hands out a call's tensors in their order.
class TensorList {
 public:
  TensorList(const DLTensor* tensors, std::size_t count) : rest_(tensors, count) {}

  TensorView next();
  double next_scalar();

 private:
  std::span<const DLTensor> rest_;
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
