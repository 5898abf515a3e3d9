#pragma once

#include <vector>

#include "nearlight/runtime.hpp"
#include "nearlight/tensor.hpp"

namespace nearlight::test {

/// The nearest values of a floating-point dtype.
std::vector<double> rounded(std::vector<double> values, DType dtype);

/// ‖actual − expected‖ / ‖expected‖; infinite for a NaN, or for anything but zeros against zeros.
double relative_error(const std::vector<double>& actual, const std::vector<double>& expected);

/// A dense tensor in an allocation of its own, so that a memory checker sees its ends. It starts as NaN.
class DeviceTensor {
 public:
  DeviceTensor() = default;

  /// `memory_order` lists the axes from the outermost in memory; empty means row-major.
  DeviceTensor(Device device, DType dtype, const Dims& shape, const Dims& memory_order = {});

  [[nodiscard]] const TensorView& view() const { return view_; }

  /// Values come and go with the axes in `value_order`; empty means row-major.
  void write(const std::vector<double>& values, const Dims& value_order = {});
  [[nodiscard]] std::vector<double> read(const Dims& value_order = {}) const;

 private:
  Buffer memory_;
  TensorView view_;
};

}  // namespace nearlight::test
