// What Nearlight's solutions of convnext-forward and convnext-train share.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "kit/bfloat16.hpp"
#include "kit/entry.hpp"
#include "nearlight/convnext.hpp"

namespace nearlight::tasks::convnext {

namespace library = nearlight::convnext;

inline library::Parameters read_parameters(kit::TensorList& list) {
  // The members are in the order of task.toml, and braces evaluate from left to right.
  const auto next = [&] { return list.next(); };
  return {next(), next(), next(), next(), next(), next(), next(), next(), next(), next()};
}

/// Lays tensors out at the start of a solution's workspace, and leaves the rest to the library. The library's
/// CPU back end is float32 only, so there each bfloat16 image gets a float32 stand-in.
class Staging {
 public:
  /// Touches no data, and only counts the workspace that a run would take.
  Staging() = default;
  explicit Staging(const nearlight_task_context& context) : context_(&context) {}

  [[nodiscard]] std::size_t bytes() const { return used_; }

  /// An uninitialised dense tensor with the device, shape, strides and dtype of `like`.
  TensorView place(TensorView like) {
    constexpr std::size_t kAlignment = 256;
    const std::size_t offset = used_;
    used_ += round_up(static_cast<std::size_t>(like.elements()) * size_of(like.dtype), kAlignment);
    if (context_ != nullptr && used_ > context_->workspace_bytes)
      throw InvalidArgument("the workspace is too small");
    like.data = context_ == nullptr ? nullptr : static_cast<char*>(context_->workspace) + offset;
    return like;
  }

  TensorView input(const TensorView& image) {
    if (!needs_stand_in(image)) return image;
    TensorView wide = stand_in(image);
    if (context_ != nullptr) copy<kit::Bfloat16, float>(image, wide);
    return wide;
  }

  /// `image` gets its values in `finish`.
  TensorView output(const TensorView& image) {
    return needs_stand_in(image) ? results_.emplace_back(stand_in(image), image).first : image;
  }

  void finish() const {
    for (const auto& [wide, image] : results_) copy<float, kit::Bfloat16>(wide, image);
  }

  /// For the library, once all tensors are placed.
  [[nodiscard]] Context rest() const {
    return {.stream = {context_->stream},
            .workspace = static_cast<char*>(context_->workspace) + used_,
            .workspace_bytes = context_->workspace_bytes - used_};
  }

 private:
  static bool needs_stand_in(const TensorView& image) {
    return !image.device.is_cuda() && image.dtype == DType::bf16;
  }

  TensorView stand_in(TensorView image) {
    image.dtype = DType::f32;
    return place(image);
  }

  template <typename From, typename To>
  static void copy(const TensorView& from, const TensorView& to) {
    std::copy_n(static_cast<const From*>(from.data), from.elements(), static_cast<To*>(to.data));
  }

  const nearlight_task_context* context_ = nullptr;
  std::size_t used_ = 0;
  std::vector<std::pair<TensorView, TensorView>> results_;
};

/// Takes x and the parameters from `inputs`, and y from `outputs`.
inline library::ForwardArguments read_forward(Staging& staging, kit::TensorList& inputs,
                                              kit::TensorList& outputs) {
  const TensorView x = staging.input(inputs.next());
  return {.x = x,
          .parameters = read_parameters(inputs),
          .branch_dtype = x.dtype,
          .y = staging.output(outputs.next())};
}

}  // namespace nearlight::tasks::convnext
