#include <fmt/format.h>

#include <cstring>
#include <new>

#include "nearlight/error.hpp"
#include "nearlight/runtime.hpp"
#include "runtime/gpu.hpp"

namespace nearlight {
namespace {

constexpr std::align_val_t kHostAlignment{256};

void release_host(void* memory) { ::operator delete(memory, kHostAlignment); }

}  // namespace

Buffer::Buffer(Device device, std::size_t bytes) : bytes_(bytes), device_(device) {
  const DeviceScope scope(device);
  if (bytes == 0) return;
  if (device.is_cuda()) {
    memory_ = {gpu::allocate(bytes), gpu::release};
    return;
  }
  // Linux grants more than it has, and kills the process that then touches it.
  if (bytes <= properties_of(device).memory_bytes) {
    memory_ = {::operator new(bytes, kHostAlignment, std::nothrow), release_host};
  }
  if (!memory_) throw OutOfMemory(fmt::format("allocating {} bytes on the CPU: out of memory", bytes));
}

void copy_bytes(void* to, Device to_device, const void* from, Device from_device, std::size_t bytes,
                StreamView stream) {
  if (bytes == 0) return;
  if (!to_device.is_cuda() && !from_device.is_cuda()) {
    std::memcpy(to, from, bytes);
    return;
  }
  const DeviceScope scope(to_device.is_cuda() ? to_device : from_device);
  gpu::copy(to, from, bytes, stream);
}

void fill_bytes(void* to, Device device, std::uint8_t value, std::size_t bytes, StreamView stream) {
  if (bytes == 0) return;
  const DeviceScope scope(device);
  if (device.is_cuda()) {
    gpu::fill(to, value, bytes, stream);
  } else {
    std::memset(to, value, bytes);
  }
}

}  // namespace nearlight
