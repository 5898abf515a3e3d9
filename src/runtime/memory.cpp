#include <cstring>

#include "nearlight/runtime.hpp"
#include "runtime/gpu.hpp"
#include "runtime/pool.hpp"
#include "runtime/staging.hpp"

namespace nearlight {

Buffer::Buffer(Device device, std::size_t bytes) : memory_(nullptr, {.device = device}) {
  const DeviceScope scope(device);
  if (bytes != 0) memory_ = pool::allocate_unpooled(device, bytes);
}

Buffer::Buffer(Device device, std::size_t bytes, StreamView stream) : memory_(nullptr, {.device = device}) {
  const DeviceScope scope(device);
  if (bytes != 0) memory_ = pool::allocate(device, bytes, stream);
}

Buffer Buffer::zeros(Device device, std::size_t bytes, StreamView stream) {
  Buffer buffer(device, bytes, stream);
  fill_bytes(buffer.data(), device, 0, bytes, stream);
  return buffer;
}

void copy_bytes(void* to, Device to_device, const void* from, Device from_device, std::size_t bytes,
                StreamView stream) {
  if (bytes == 0) return;
  if (!to_device.is_cuda() && !from_device.is_cuda()) {
    std::memcpy(to, from, bytes);
    return;
  }
  const Device device = to_device.is_cuda() ? to_device : from_device;
  const DeviceScope scope(device);
  if (to_device.kind != from_device.kind) {
    using Direction = gpu::HostTransfer::Direction;
    const Direction direction = to_device.is_cuda() ? Direction::upload : Direction::download;
    if (gpu::staged_copy({direction, to, from, bytes, device.index, stream})) return;
  }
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
