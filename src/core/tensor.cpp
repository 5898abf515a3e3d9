#include "nearlight/tensor.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <functional>
#include <numeric>

#include "nearlight/error.hpp"

namespace nearlight {

Dims::Dims(std::span<const std::int64_t> values) {
  if (values.size() > inline_.size()) {
    spilled_.assign(values.begin(), values.end());
  } else {
    std::ranges::copy(values, inline_.begin());
    inline_size_ = values.size();
  }
}

std::string to_string(const Dims& dims) {
  return fmt::format("[{}]", fmt::join(dims.begin(), dims.end(), ", "));
}

Dims row_major_strides(const Dims& shape) {
  Dims strides = shape;
  std::uint64_t stride = 1;  // unsigned, since the shape has not been checked yet
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = static_cast<std::int64_t>(stride);
    stride *= static_cast<std::uint64_t>(std::max<std::int64_t>(shape[axis], 1));
  }
  return strides;
}

TensorView TensorView::row_major(void* data, DType dtype, Device device, const Dims& shape) {
  return {
      .data = data, .dtype = dtype, .device = device, .shape = shape, .strides = row_major_strides(shape)};
}

std::int64_t TensorView::elements() const {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
}

bool TensorView::is_row_major() const {
  if (strides.size() != rank()) return false;
  if (elements() == 0) return true;
  std::uint64_t dense = 1;
  for (std::size_t axis = rank(); axis-- > 0;) {
    if (shape[axis] != 1 && strides[axis] != static_cast<std::int64_t>(dense)) return false;
    dense *= static_cast<std::uint64_t>(std::max<std::int64_t>(shape[axis], 1));
  }
  return true;
}

TensorView TensorView::permuted(const Dims& order) const {
  bool valid = order.size() == rank() && strides.size() == rank();
  for (std::size_t axis = 0; valid && axis < rank(); ++axis) {
    valid = std::count(order.begin(), order.end(), static_cast<std::int64_t>(axis)) == 1;
  }
  if (!valid) {
    throw InvalidArgument(fmt::format("permuted: {} is no order of the axes of shape {} and strides {}",
                                      to_string(order), to_string(shape), to_string(strides)));
  }
  TensorView result = *this;
  for (std::size_t axis = 0; axis < rank(); ++axis) {
    result.shape[axis] = shape[static_cast<std::size_t>(order[axis])];
    result.strides[axis] = strides[static_cast<std::size_t>(order[axis])];
  }
  return result;
}

}  // namespace nearlight
