// The weights of the product that follows or precedes the norm, in one launch. It serves the Python package.
//
// (x̂ · scale + shift) Wᵀ + b = x̂ (W · scale)ᵀ + (b + W shift)
#pragma once

#include <cstdint>
#include <optional>

#include "core/host_device.hpp"
#include "nearlight/tensor.hpp"

namespace nearlight::channel_norm {

/// Each tensor is float32, bfloat16 or float16, and has any strides. The sums are float32.
struct FoldArguments {
  TensorView weight{};                ///< [K, C, p, p]
  std::optional<TensorView> bias{};   ///< [K]; zeros if missing
  std::optional<TensorView> scale{};  ///< [C]; ones if missing
  std::optional<TensorView> shift{};  ///< [C]; zeros if missing

  TensorView matrix{};                      ///< result: [K, p · p · C], in the order of a patch
  std::optional<TensorView> folded_bias{};  ///< result: [K]
};

void fold(const FoldArguments& arguments, StreamView stream);

/// A vector, or with more strides the weight or the matrix. `data` is null for one that is missing.
struct Strided {
  void* data = nullptr;
  DType dtype = DType::f32;
  std::int64_t strides[4]{};
};

struct Fold {
  int outputs = 0;
  int channels = 0;
  int patch = 0;
  Strided weight{};
  Strided bias{};
  Strided scale{};
  Strided shift{};
  Strided matrix{};
  Strided folded_bias{};

  /// Writes the entries first, first + step, … of a row, and returns their share of W shift. `Numbers` has
  /// the device's `load` and `store`.
  template <class Numbers>
  [[nodiscard]] NEARLIGHT_HOST_DEVICE float write_row(int row, int first, int step) const {
    float shifted = 0;
    for (int column = first; column < patch * patch * channels; column += step) {
      const int c = column % channels;
      const int tap = column / channels;
      const float value =
          Numbers::load(weight, (row * weight.strides[0]) + (c * weight.strides[1]) +
                                    (tap / patch * weight.strides[2]) + (tap % patch * weight.strides[3]));
      if (shift.data != nullptr) shifted += value * Numbers::load(shift, c * shift.strides[0]);
      const float factor = scale.data == nullptr ? 1 : Numbers::load(scale, c * scale.strides[0]);
      Numbers::store(matrix, (row * matrix.strides[0]) + (column * matrix.strides[1]), value * factor);
    }
    return shifted;
  }

  template <class Numbers>
  NEARLIGHT_HOST_DEVICE void write_bias(int row, float shifted) const {
    if (folded_bias.data == nullptr) return;
    const float own = bias.data == nullptr ? 0 : Numbers::load(bias, row * bias.strides[0]);
    Numbers::store(folded_bias, row * folded_bias.strides[0], own + shifted);
  }
};

namespace gpu {
void run(const Fold& problem, StreamView stream);
}

}  // namespace nearlight::channel_norm
