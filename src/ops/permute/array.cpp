#include "nearlight/array.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "core/argument_checker.hpp"
#include "core/overlap.hpp"
#include "nearlight/error.hpp"
#include "ops/permute/dispatch.hpp"
#include "runtime/gpu.hpp"

namespace nearlight {
namespace {

using permutation::check_alone;
using permutation::run_copy;

std::size_t bytes_of(const TensorView& dense) {
  return static_cast<std::size_t>(dense.elements()) * size_of(dense.dtype);
}

/// The tensor's axes from the farthest in memory to the closest.
Dims memory_order(const TensorView& tensor) {
  std::vector<std::int64_t> order(tensor.rank());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater(), [&](std::int64_t axis) { return tensor.strides[axis]; });
  return Dims(order);
}

void send_dense(const TensorView& to, const TensorView& from, StreamView stream) {
  copy_bytes(to.data, to.device, from.data, from.device, bytes_of(from), stream);
}

// A graph would go on reading the packed copy after it is gone.
void refuse_capture(Device device, StreamView stream) {
  const DeviceScope scope(device);
  if (!gpu::stream_id(stream)) throw InvalidArgument("an upload can be captured only from dense host memory");
}

// Only a dense block travels. Where the layouts differ, a GPU is the faster at rearranging it.
void move_between_devices(const TensorView& given_to, const TensorView& given_from, StreamView stream) {
  const Dims order = memory_order(given_to.device.is_cuda() ? given_from : given_to);
  const TensorView to = given_to.permuted(order);
  const TensorView from = given_from.permuted(order);
  Array packed;
  if (!from.is_row_major()) {
    if (!from.device.is_cuda()) refuse_capture(to.device, stream);
    packed = Array(from.dtype, from.device, from.shape, stream);
    run_copy(packed.view(), from, stream);
  }
  const TensorView& sent = from.is_row_major() ? from : packed.view();
  if (to.is_row_major()) {
    send_dense(to, sent, stream);
    return;
  }
  const Array received(to.dtype, to.device, to.shape, stream);
  send_dense(received.view(), sent, stream);
  if (!to.device.is_cuda()) synchronize(from.device, stream);
  run_copy(to, received.view(), stream);
}

void move(std::string_view operation, const TensorView& to, const TensorView& from, StreamView stream) {
  if (to.device.kind == from.device.kind) {
    const ArgumentChecker check(operation, "from", from, Pointers::required);
    if (to.device != from.device) {
      check.fail("to", fmt::format("must be on the CPU or on {} like from, but is on {}",
                                   to_string(from.device), to_string(to.device)));
    }
    check.apart("to", to, "from", from);
    run_copy(to, from, stream);
    return;
  }
  if (to.is_row_major() && from.is_row_major()) {
    send_dense(to, from, stream);
  } else {
    move_between_devices(to, from, stream);
  }
  if (from.device.is_cuda()) synchronize(from.device, stream);
}

Array copy_to(std::string_view operation, Device device, const TensorView& from, StreamView stream) {
  check_alone(operation, "from", from);
  Array result(from.dtype, device, from.shape, stream);
  move(operation, result.view(), from, stream);
  return result;
}

}  // namespace

Array::Array(DType dtype, Device device, const Dims& shape, StreamView stream)
    : view_(TensorView::row_major(nullptr, dtype, device, shape)) {
  if (std::ranges::any_of(shape, [](std::int64_t extent) { return extent < 0; })) {
    throw InvalidArgument(
        fmt::format("Array: shape must have no negative extent, but is {}", to_string(shape)));
  }
  if (!byte_range(view_)) {
    throw OutOfMemory(
        fmt::format("allocating a {} array of shape {}: out of memory", name_of(dtype), to_string(shape)));
  }
  buffer_ = Buffer(device, bytes_of(view_), stream);
  view_.data = buffer_.data();
}

Array Array::zeros(DType dtype, Device device, const Dims& shape, StreamView stream) {
  Array array(dtype, device, shape, stream);
  fill_bytes(array.buffer_.data(), device, 0, array.buffer_.bytes(), stream);
  return array;
}

Array upload(const TensorView& from, Device device, StreamView stream) {
  return copy_to("upload", device, from, stream);
}

Array download(const TensorView& from, StreamView stream) {
  return copy_to("download", Device::cpu(), from, stream);
}

void transfer(const TensorView& to, const TensorView& from, StreamView stream) {
  check_alone("transfer", "from", from);
  const ArgumentChecker check("transfer", "to", to, Pointers::required);
  check.addressable("to", to, from.dtype, from.shape);
  check.distinct_elements("to", to);
  move("transfer", to, from, stream);
}

}  // namespace nearlight
