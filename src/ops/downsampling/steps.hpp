// What stands between the layers' norms and products. `Numbers` has a device's `load` and `store`.
#pragma once

#include <cstdint>

#include "core/host_device.hpp"
#include "core/small_divisor.hpp"
#include "cuda/library_product.hpp"

namespace nearlight::downsampling {

/// `data` is null for a tensor that is missing. Only images and weights use the strides.
struct Strided {
  void* data = nullptr;
  DType dtype = DType::f32;
  std::int64_t strides[4]{};
};

/// The columns of a matrix of patches run over a patch's rows, its columns and then the channels.
struct Patch {
  SmallDivisor side{};
  SmallDivisor channels{};

  [[nodiscard]] NEARLIGHT_HOST_DEVICE int depth() const {
    return static_cast<int>(side.value * side.value * channels.value);
  }

  [[nodiscard]] NEARLIGHT_HOST_DEVICE std::uint32_t channel_of(std::uint32_t column) const {
    return channels.split(column);
  }

  /// Of a column's entry in an image or the weight, from the patch's first.
  [[nodiscard]] NEARLIGHT_HOST_DEVICE std::int64_t offset(const Strided& tensor, std::uint32_t column) const {
    const std::uint32_t channel = channels.split(column);
    const std::uint32_t across = side.split(column);
    return (channel * tensor.strides[1]) + (column * tensor.strides[2]) + (across * tensor.strides[3]);
  }
};

/// Copies an image's patches to their matrix, or back.
struct PatchCopy {
  Patch patch{};
  int count = 0;
  SmallDivisor down{};  // a sample's patches
  SmallDivisor across{};
  Strided image{};
  Strided matrix{};
  bool writes_image = false;

  [[nodiscard]] NEARLIGHT_HOST_DEVICE std::int64_t start_in_image(std::uint32_t row) const {
    const std::uint32_t w = across.split(row) * patch.side.value;
    const std::uint32_t h = down.split(row) * patch.side.value;
    return (row * image.strides[0]) + (h * image.strides[2]) + (w * image.strides[3]);
  }
};

/// (x̂ · scale + shift) Wᵀ + b = x̂ (W · scale)ᵀ + (b + W shift)
struct Fold {
  Patch patch{};
  int outputs = 0;
  Strided weight{};
  Strided bias{};
  Strided scale{};
  Strided shift{};
  Strided matrix{};
  Strided folded_bias{};

  /// Writes the entries first, first + step, … of a row, and returns their share of W shift.
  template <class Numbers>
  [[nodiscard]] NEARLIGHT_HOST_DEVICE float write_row(std::int64_t row, int first, int step) const {
    float shifted = 0;
    for (int column = first; column < patch.depth(); column += step) {
      const std::uint32_t c = patch.channel_of(column);
      const float value = Numbers::load(weight, (row * weight.strides[0]) + patch.offset(weight, column));
      if (shift.data != nullptr) shifted += value * Numbers::load(shift, c);
      const float factor = scale.data == nullptr ? 1 : Numbers::load(scale, c);
      Numbers::store(matrix, (row * patch.depth()) + column, value * factor);
    }
    return shifted;
  }

  template <class Numbers>
  NEARLIGHT_HOST_DEVICE void write_bias(int row, float shifted) const {
    Numbers::store(folded_bias, row, (bias.data == nullptr ? 0 : Numbers::load(bias, row)) + shifted);
  }
};

/// Parts of the sums of a matrix's columns.
struct ColumnParts {
  static constexpr int kColumns = 64;  // a block's

  Strided matrix{};
  int rows = 0;
  int columns = 0;
  float* values = nullptr;  // [count, columns]
  int count = 0;
};

/// The fold's gradients: db from its parts, and dW = sums · scale + db ⊗ shift.
struct Unfold {
  Patch patch{};
  int outputs = 0;
  const float* sums = nullptr;  // dyᵀ patches
  ColumnParts bias_parts{};     // none if db is there already
  Strided scale{};
  Strided shift{};
  Strided grad_weight{};
  float* grad_bias = nullptr;

  /// Writes the entries first, first + step, … of a row, if dW is wanted.
  template <class Numbers>
  NEARLIGHT_HOST_DEVICE void write_row(std::int64_t row, int first, int step, float bias) const {
    for (int column = first; grad_weight.data != nullptr && column < patch.depth(); column += step) {
      const std::uint32_t c = patch.channel_of(column);
      float value = sums[(row * patch.depth()) + column];
      if (scale.data != nullptr) value *= Numbers::load(scale, c);
      if (shift.data != nullptr) value += bias * Numbers::load(shift, c);
      Numbers::store(grad_weight, (row * grad_weight.strides[0]) + patch.offset(grad_weight, column), value);
    }
  }
};

/// They are plain loops, with which the layers can be tested anywhere.
namespace cpu {
void run(const PatchCopy& step);
void run(const Fold& step);
void run(const ColumnParts& step);
void run(const Unfold& step);
void run(const cuda::LibraryProduct& step);
}  // namespace cpu

namespace gpu {
void run(const PatchCopy& step, const Context& context);
void run(const Fold& step, const Context& context);
void run(const ColumnParts& step, const Context& context);
void run(const Unfold& step, const Context& context);
using cuda::run;
}  // namespace gpu

}  // namespace nearlight::downsampling
