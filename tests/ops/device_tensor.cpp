#include "ops/device_tensor.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

namespace nearlight::test {
namespace {

// GCC 11 has no _Float16. Inputs are within float16's range, and a result beyond it reads as NaN.
std::uint16_t to_half(float value) {
  const int exponent = std::max(std::ilogb(value), -14);
  const auto steps = static_cast<int>(std::nearbyint(std::ldexp(std::abs(value), 10 - exponent)));
  return static_cast<std::uint16_t>((std::signbit(value) ? 0x8000 : 0) + (exponent + 14) * 1024 + steps);
}

double from_half(std::uint32_t bits) {
  const auto exponent = static_cast<int>(bits >> 10U & 31U);
  if (exponent == 31) return std::numeric_limits<double>::quiet_NaN();
  const double size = std::ldexp(bits % 1024 + (exponent == 0 ? 0 : 1024), std::max(exponent, 1) - 25);
  return bits >= 0x8000U ? -size : size;
}

void encode(double value, DType dtype, std::byte* to) {
  const auto single = static_cast<float>(value);
  if (dtype == DType::f32) {
    std::memcpy(to, &single, sizeof(single));
  } else if (dtype == DType::f16) {
    const std::uint16_t half = to_half(single);
    std::memcpy(to, &half, sizeof(half));
  } else {
    const auto bits = std::bit_cast<std::uint32_t>(single);
    const auto nearest = static_cast<std::uint16_t>((bits + 0x7fffU + (bits >> 16U & 1U)) >> 16U);
    std::memcpy(to, &nearest, sizeof(nearest));
  }
}

double decode(const std::byte* from, DType dtype) {
  std::uint32_t bits = 0;
  std::memcpy(&bits, from, size_of(dtype));
  if (dtype == DType::f16) return from_half(bits);
  return std::bit_cast<float>(dtype == DType::f32 ? bits : bits << 16U);
}

// The byte offset of each value.
std::vector<std::size_t> offsets_of(const TensorView& tensor, const Dims& value_order) {
  const TensorView view = value_order.size() == 0 ? tensor : tensor.permuted(value_order);
  std::vector<std::size_t> offsets;
  for (std::int64_t i = 0, count = view.elements(); i < count; ++i) {
    std::int64_t offset = 0;
    std::int64_t rest = i;
    for (std::size_t axis = view.rank(); axis-- > 0; rest /= view.shape[axis])
      offset += rest % view.shape[axis] * view.strides[axis];
    offsets.push_back(static_cast<std::size_t>(offset) * size_of(view.dtype));
  }
  return offsets;
}

}  // namespace

std::vector<double> rounded(std::vector<double> values, DType dtype) {
  std::array<std::byte, sizeof(float)> bytes{};
  for (double& value : values) {
    encode(value, dtype, bytes.data());
    value = decode(bytes.data(), dtype);
  }
  return values;
}

double relative_error(const std::vector<double>& actual, const std::vector<double>& expected) {
  double error = 0;
  double norm = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    error += (actual.at(i) - expected[i]) * (actual.at(i) - expected[i]);
    norm += expected[i] * expected[i];
  }
  if (std::isnan(error)) return std::numeric_limits<double>::infinity();
  return error == 0 ? 0 : std::sqrt(error / norm);
}

DeviceTensor::DeviceTensor(Device device, DType dtype, const Dims& shape, const Dims& memory_order)
    : view_(TensorView::row_major(nullptr, dtype, device, shape)) {
  if (memory_order.size() != 0) {
    const Dims dense = row_major_strides(view_.permuted(memory_order).shape);
    for (std::size_t i = 0; i < shape.size(); ++i)
      view_.strides[static_cast<std::size_t>(memory_order[i])] = dense[i];
  }
  memory_ = Buffer(device, static_cast<std::size_t>(view_.elements()) * size_of(dtype));
  view_.data = memory_.data();
  fill_bytes(memory_.data(), device, 0xff, memory_.bytes());
}

void DeviceTensor::write(const std::vector<double>& values, const Dims& value_order) {
  std::vector<std::byte> bytes(memory_.bytes());
  const std::vector<std::size_t> offsets = offsets_of(view_, value_order);
  for (std::size_t i = 0; i < offsets.size(); ++i) encode(values.at(i), view_.dtype, &bytes[offsets[i]]);
  copy_bytes(view_.data, view_.device, bytes.data(), Device::cpu(), bytes.size());
  synchronize(view_.device);
}

std::vector<double> DeviceTensor::read(const Dims& value_order) const {
  std::vector<std::byte> bytes(memory_.bytes());
  synchronize(view_.device);
  copy_bytes(bytes.data(), Device::cpu(), view_.data, view_.device, bytes.size());
  synchronize(view_.device);
  std::vector<double> values;
  for (const std::size_t offset : offsets_of(view_, value_order))
    values.push_back(decode(&bytes[offset], view_.dtype));
  return values;
}

}  // namespace nearlight::test
