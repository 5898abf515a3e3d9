#pragma once

#include <deque>
#include <memory>
#include <string>

#include "judge/child/remote.hpp"

namespace nearlight::harness {

/// Python children that start CUDA ahead of the solutions that they will run. They have run nothing else but
/// nearlight_child/warm_up.py.
class Spares {
 public:
  explicit Spares(Device device) : device_(device) {}

  /// Makes the oldest idle, and returns its kind.
  std::string offer_one();

  /// Does not wait.
  void refill();

  /// Until none is still starting, which would disturb a time.
  void await();

 private:
  Device device_;
  std::deque<std::unique_ptr<RemoteRunner>> starting_;
};

}  // namespace nearlight::harness
