#pragma once

#include <array>
#include <string>

#include "ops/block_reference.hpp"
#include "ops/device_tensor.hpp"
#include "support/two_streams.hpp"

namespace nearlight::test {

/// Seeded random inputs, with every bias non-zero, γ near 1 and, from three samples on, one of them dropped.
BlockInputs random_block(const BlockShape& shape, convnext::Gelu gelu = convnext::Gelu::erf,
                         unsigned seed = 1);

BlockInputs with_layer_scale(BlockInputs inputs, double size);
BlockInputs without_grn(BlockInputs inputs);

Values random_values(std::size_t count, double deviation, unsigned seed, double mean = 0);

struct Storage {
  DType branch = DType::f32;
  DType residual = DType::f32;
  unsigned nchw = 0;  ///< a bit for each of x, x̂, dy and dx; y goes with dx

  bool drop_path = true;
  convnext::Precision precision = convnext::Precision::accurate;
  bool saves_expanded = true;

  static constexpr unsigned kAllNchw = 15;
};

/// A block's inputs on a device.
class DeviceBlock {
 public:
  DeviceBlock(Device device, BlockInputs inputs, const Storage& storage);

  [[nodiscard]] const convnext::Options& options() const { return options_; }

 protected:
  using Tensors = std::array<DeviceTensor, kParameterCount>;

  [[nodiscard]] DeviceTensor image(DType dtype, unsigned nchw_bit) const;
  [[nodiscard]] convnext::Parameters views_of(const Tensors& tensors) const;
  [[nodiscard]] convnext::Saved saved_views() const;
  [[nodiscard]] std::optional<TensorView> sample_scale_view() const;
  [[nodiscard]] std::optional<TensorView> pixel_tokens_view() const;
  [[nodiscard]] std::string description() const;

  Device device_;
  BlockInputs inputs_;
  Storage storage_;
  convnext::Options options_;
  DeviceTensor x_, sample_scale_, normalized_, rstd_, expanded_, global_norm_;
  Tensors parameters_;
  Buffer pixel_tokens_;
};

/// A forward call on a device, beside the float64 results.
class ForwardCase : public DeviceBlock {
 public:
  ForwardCase(Device device, BlockInputs inputs, Storage storage = {});

  [[nodiscard]] convnext::ForwardArguments arguments(bool training) const;
  void run(const std::string& variant, bool training, const Caller& caller = call_once) const;
  [[nodiscard]] Values y() const;

  /// Expects y − x, and for training all that is saved, within the limit of the dtype and precision.
  void expect_right(bool training) const;

 private:
  BlockForward expected_;
  DeviceTensor y_;
};

/// A backward call on a device, beside the float64 results for the very values that the device holds.
class BackwardCase : public DeviceBlock {
 public:
  BackwardCase(Device device, BlockInputs inputs, const Storage& storage = {}, double grad_scale = 1);

  /// With a size of dy for each sample.
  BackwardCase(Device device, BlockInputs inputs, const Storage& storage, const Values& grad_scales);

  [[nodiscard]] const convnext::BackwardArguments& arguments() const { return arguments_; }

  /// A workspace full of NaN. The results are filled with NaN too.
  [[nodiscard]] Buffer poisoned_workspace(std::size_t bytes) const;

  /// Leaves out the other gradients' tensors.
  void want_only(convnext::Gradients wanted);
  void leave_out_filter();

  void set_grad_y(std::size_t index, double value);
  void run(const std::string& variant = {}, const Caller& caller = call_once) const;
  [[nodiscard]] BlockGradients results() const;
  [[nodiscard]] const BlockGradients& expected() const { return expected_; }

  /// Expects every wanted result within the limit of the dtype and precision.
  void expect_right() const;

 private:
  Values grad_y_values_;
  BlockGradients expected_;
  DeviceTensor grad_y_, grad_x_;
  Tensors grad_parameters_;
  convnext::BackwardArguments arguments_;
};

}  // namespace nearlight::test
