#pragma once

#include <array>
#include <cstddef>
#include <mutex>

namespace nearlight {

/// One value a GPU, made when first asked for. None is destroyed: by the process's end the driver may be
/// gone.
template <class Value>
class PerDevice {
 public:
  template <class Make>
  Value& get(int device, const Make& make) {
    Slot& slot = slots_.at(static_cast<std::size_t>(device));
    const std::scoped_lock lock(slot.mutex);
    if (slot.value == nullptr) slot.value = new Value(make());
    return *slot.value;
  }

 private:
  struct Slot {
    std::mutex mutex;
    Value* value = nullptr;
  };
  std::array<Slot, 256> slots_{};
};

}  // namespace nearlight
