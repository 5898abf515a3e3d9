#pragma once

#include <cstddef>
#include <cstdint>

#include "core/host_device.hpp"

namespace nearlight {

/// Hands out the parts of a workspace. Without memory it only counts, so that one function both sizes a
/// workspace and lays it out.
class WorkspaceCarver {
 public:
  WorkspaceCarver() = default;
  explicit WorkspaceCarver(void* memory) : base_(static_cast<std::byte*>(memory)) {}

  void* take_bytes(std::size_t bytes) {
    void* part = base_ == nullptr ? nullptr : base_ + used_;
    used_ += round_up(bytes, kPartAlignment);
    return part;
  }

  template <class T>
  T* take(std::int64_t count) {
    return static_cast<T*>(take_bytes(static_cast<std::size_t>(count) * sizeof(T)));
  }

  [[nodiscard]] std::size_t used_bytes() const { return used_; }

 private:
  static constexpr std::size_t kPartAlignment = 256;
  std::byte* base_ = nullptr;
  std::size_t used_ = 0;
};

}  // namespace nearlight
