#include "eval/arguments.hpp"

#include <bit>

#include "core/host_device.hpp"
#include "nearlight/dlpack.hpp"

namespace nearlight::harness {
namespace {

constexpr std::size_t kAlignment = 256;

}  // namespace

Arguments::Arguments(const std::vector<ArgumentSpec>& specs, Device device, std::size_t places)
    : offsets_(specs.size()), scalars_(specs.size()), places_(places) {
  for (std::size_t index = 0; index < specs.size(); ++index) {
    const ArgumentSpec& spec = specs[index];
    TensorView view{.dtype = spec.dtype, .device = device, .shape = spec.shape, .strides = spec.strides};
    if (spec.scalar) {
      scalars_[index] = spec.dtype == DType::f64 ? std::bit_cast<std::int64_t>(*spec.scalar)
                                                 : static_cast<std::int64_t>(*spec.scalar);
      view.device = Device::cpu();
      view.data = &scalars_[index];
    } else {
      offsets_[index] = bytes_;
      const std::size_t bytes = static_cast<std::size_t>(view.elements()) * size_of(spec.dtype);
      bytes_ += round_up(bytes, kAlignment);
    }
    views_.push_back(view);
  }
  memory_ = Buffer(device, bytes_ + (places * kAlignment));
  point_at_place();
}

char* Arguments::start() const { return static_cast<char*>(memory_.data()) + (place_ * kAlignment); }

void Arguments::point_at_place() {
  tensors_.clear();
  for (std::size_t index = 0; index < views_.size(); ++index) {
    if (const auto offset = offsets_[index]) views_[index].data = start() + *offset;
    tensors_.push_back(to_dltensor(views_[index]));
  }
}

void Arguments::move_and_copy(const Arguments& source, StreamView stream) {
  place_ = (place_ + 1) % places_;
  point_at_place();
  copy_bytes(start(), memory_.device(), source.start(), source.memory_.device(), bytes_, stream);
}

void Arguments::assign(std::size_t index, const TensorView& source, StreamView stream) const {
  copy_bytes(views_[index].data, memory_.device(), source.data, source.device,
             static_cast<std::size_t>(source.elements()) * size_of(source.dtype), stream);
}

void Arguments::fill(std::uint8_t byte, StreamView stream) const {
  fill_bytes(start(), memory_.device(), byte, bytes_, stream);
}

}  // namespace nearlight::harness
