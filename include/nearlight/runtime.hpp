#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "nearlight/device.hpp"

namespace nearlight {

/// Whether this build holds the CUDA back end.
bool built_with_cuda();

/// Whether the machine has an NVIDIA GPU, whether or not this build can use it.
bool machine_has_nvidia_gpu();

/// The number of GPUs that CUDA sees; 0 without a driver or in a build without CUDA.
int cuda_device_count();

/// Why `device` cannot be used, or nothing if it can.
std::optional<std::string> why_unavailable(Device device);

/// Throws DeviceUnavailable if `device` cannot be used.
const DeviceProperties& properties_of(Device device);

/// Waits for all work on the device.
void synchronize(Device device);

/// Makes `device` the calling thread's CUDA device while it lives. It does nothing for the CPU.
class DeviceScope {
 public:
  explicit DeviceScope(Device device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  std::optional<int> restore_;
};

/// Owns a CUDA stream that does not wait for the default one. On the CPU it owns nothing.
class Stream {
 public:
  explicit Stream(Device device);

  [[nodiscard]] StreamView view() const { return {handle_.get()}; }
  void synchronize() const;

 private:
  std::unique_ptr<void, void (*)(void*)> handle_;
};

/// Owns uninitialised memory on a device, aligned to 256 bytes.
class Buffer {
 public:
  Buffer() = default;
  /// Throws OutOfMemory if the device has no room.
  Buffer(Device device, std::size_t bytes);

  [[nodiscard]] void* data() const { return memory_.get(); }
  [[nodiscard]] std::size_t bytes() const { return memory_ ? bytes_ : 0; }
  [[nodiscard]] Device device() const { return device_; }

 private:
  std::unique_ptr<void, void (*)(void*)> memory_{nullptr, nullptr};
  std::size_t bytes_ = 0;
  Device device_{};
};

/// Copies in stream order. Wait for the stream before the host reads a download.
void copy_bytes(void* to, Device to_device, const void* from, Device from_device, std::size_t bytes,
                StreamView stream = {});

/// Sets every byte to `value`, in stream order.
void fill_bytes(void* to, Device device, std::uint8_t value, std::size_t bytes, StreamView stream = {});

}  // namespace nearlight
