#include "permute/strided_case.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace nearlight::test {

Strided permuted(const Dims& shape, const Dims& order) {
  const TensorView view = TensorView::row_major(nullptr, DType::u8, Device::cpu(), shape).permuted(order);
  return {view.shape, view.strides};
}

Strided random_layout(const Dims& shape, bool may_repeat, std::mt19937& random) {
  const auto one_in = [&](unsigned count) { return random() % count == 0; };
  std::vector<std::size_t> order(shape.size());
  std::iota(order.begin(), order.end(), std::size_t{0});
  std::ranges::shuffle(order, random);
  Strided layout{shape, shape, one_in(2) ? 0 : static_cast<std::int64_t>(random() % 40)};
  std::int64_t stride = one_in(12) ? 2 : 1;
  for (const std::size_t axis : order) {
    layout.strides[axis] = may_repeat && one_in(12) ? 0 : stride * (one_in(12) ? -1 : 1);
    stride =
        (stride * std::max<std::int64_t>(shape[axis], 1)) + (one_in(5) ? static_cast<int>(random() % 5) : 0);
  }
  return layout;
}

StridedArray::StridedArray(Device device, DType dtype, const Strided& layout)
    : view_{nullptr, dtype, device, layout.shape, layout.strides}, first_(layout.offset) {
  std::int64_t elements = layout.offset + 1;
  for (std::size_t axis = 0; axis < view_.rank(); ++axis) {
    const std::int64_t reach = std::max<std::int64_t>(view_.shape[axis] - 1, 0) * view_.strides[axis];
    elements += std::abs(reach);
    first_ -= std::min<std::int64_t>(reach, 0);
  }
  thread_local std::mt19937 random;
  expected_.resize(elements * size_of(dtype));
  std::ranges::generate(expected_, [] { return static_cast<std::uint8_t>(random()); });
  memory_ = Buffer(device, expected_.size());
  copy_bytes(memory_.data(), device, expected_.data(), Device::cpu(), expected_.size());
  synchronize(device);
  view_.data = static_cast<std::uint8_t*>(memory_.data()) + (first_ * size_of(dtype));
}

std::size_t StridedArray::byte_of(std::int64_t element) const {
  std::int64_t at = first_;
  for (std::size_t axis = 0; axis < view_.rank(); ++axis) {
    at += element % view_.shape[axis] * view_.strides[axis];
    element /= view_.shape[axis];
  }
  return at * size_of(view_.dtype);
}

void StridedArray::expect_copy_of(const StridedArray& source) {
  for (std::int64_t element = view_.elements(); element-- > 0;) {
    std::memcpy(&expected_[byte_of(element)], &source.expected_[source.byte_of(element)],
                size_of(view_.dtype));
  }
}

void StridedArray::expect_all(const Bytes& element) {
  for (std::int64_t at = view_.elements(); at-- > 0;) std::ranges::copy(element, &expected_[byte_of(at)]);
}

std::string StridedArray::first_difference() const {
  Bytes found(expected_.size());
  synchronize(view_.device);
  copy_bytes(found.data(), Device::cpu(), memory_.data(), view_.device, found.size());
  synchronize(view_.device);
  const auto at = std::ranges::mismatch(found, expected_).in1;
  if (at == found.end()) return "";
  return "byte " + std::to_string(at - found.begin()) + " of " + std::string(name_of(view_.dtype)) +
         to_string(view_.shape) + " with strides " + to_string(view_.strides) + " from element " +
         std::to_string(first_);
}

}  // namespace nearlight::test
