#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

#include "ops/linalg/batch.hpp"

namespace nearlight::linalg::cpu {

/// Roughly how many multiplications' time a batch takes.
struct Effort {
  std::int64_t matrices = 0;
  double total = 0;
  double largest = 0;
};

template <class Batch, class Estimate>
Effort effort_of(const Batch& batch, const Estimate& estimate) {
  Effort effort{.matrices = batch.size()};
  const std::int64_t distinct = batch.is_equal() ? 1 : batch.size();
  for (std::int64_t index = 0; index < distinct; ++index) {
    const double one = estimate(batch[index]);
    effort.total += one;
    effort.largest = std::max(effort.largest, one);
  }
  if (batch.is_equal()) effort.total *= static_cast<double>(batch.size());
  return effort;
}

/// Calls `work(begin, end)` on ranges that cover the batch, on as many threads as pay. It rethrows a failure.
void share_out(const Effort& effort, const std::function<void(std::int64_t, std::int64_t)>& work);

}  // namespace nearlight::linalg::cpu
