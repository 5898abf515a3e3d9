// The tables that describe a ragged batch to its kernels. They go to the GPU together, in one allocation.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "core/host_device.hpp"
#include "runtime/scratch.hpp"

namespace nearlight::linalg {

/// Keeps uploaded tables on the GPU.
struct TableMemory {
  Scratch of_call{};
  std::shared_ptr<const Buffer> of_plans{};
};

class Tables {
 public:
  /// Appends a table. `upload` will tell `on_device` where it lies.
  template <class Item>
  void add(const std::vector<Item>& items, const Item*& on_device) {
    const std::span<const std::byte> bytes = std::as_bytes(std::span(items));
    image_.resize(round_up(image_.size(), alignof(std::max_align_t)));
    links_.push_back({static_cast<void*>(&on_device), image_.size(), [](void* pointer, const void* address) {
                        *static_cast<const Item**>(pointer) = static_cast<const Item*>(address);
                      }});
    image_.insert(image_.end(), bytes.begin(), bytes.end());
  }

  /// Memory for `only_stream` is ready in that stream's order and must end before it. Any other is ready at
  /// once, after a wait for this copy alone.
  [[nodiscard]] TableMemory upload(Device device, std::optional<StreamView> only_stream) const;

 private:
  struct Link {
    void* pointer;
    std::size_t start;
    void (*set)(void* pointer, const void* address);
  };

  std::vector<std::byte> image_;
  std::vector<Link> links_;
};

}  // namespace nearlight::linalg
