// Between nearlight/task.h and C++: tensors as views, and exceptions as statuses.
#pragma once

#include <span>
#include <string>

#include "kit/status.hpp"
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

}  // namespace nearlight::kit
