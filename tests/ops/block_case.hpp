#pragma once

#include <array>
#include <string>

#include "ops/block_reference.hpp"
#include "ops/device_tensor.hpp"

namespace nearlight::test {

/// Seeded random inputs, with every bias non-zero, γ near 1 and, from three samples on, one of them dropped.
BlockInputs random_block(const BlockShape& shape, convnext::Gelu gelu = convnext::Gelu::erf,
                         unsigned seed = 1);

Values random_values(std::size_t count, double deviation, unsigned seed, double mean = 0);

struct Storage {
  DType branch = DType::f32;
  DType residual = DType::f32;
  unsigned nchw = 0;  ///< a bit for each of x, x̂, dy and dx

  static constexpr unsigned kAllNchw = 15;
};

/// A backward call on a device, beside the float64 results for the very values that the device holds.
class BackwardCase {
 public:
  BackwardCase(Device device, BlockInputs inputs, const Storage& storage = {}, double grad_scale = 1);

  [[nodiscard]] const convnext::BackwardArguments& arguments() const { return arguments_; }
  [[nodiscard]] const convnext::Options& options() const { return options_; }

  /// A workspace full of NaN. The results are filled with NaN too.
  [[nodiscard]] Buffer poisoned_workspace(std::size_t bytes) const;

  void set_grad_y(std::size_t index, double value);
  void run(const std::string& variant = {}, StreamView stream = {}) const;
  [[nodiscard]] BlockGradients results() const;

  /// Expects every result within the dtype's limit of float64.
  void expect_right() const;

 private:
  BlockInputs inputs_;
  Storage storage_;
  Values grad_y_values_;
  BlockGradients expected_;
  DeviceTensor x_, grad_y_, normalized_, rstd_, expanded_, global_norm_, sample_scale_, grad_x_;
  std::array<DeviceTensor, kParameterCount> parameters_, grad_parameters_;
  convnext::BackwardArguments arguments_;
  convnext::Options options_;
};

}  // namespace nearlight::test
