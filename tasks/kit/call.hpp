// One call of a task's code, with its tensors as typed arrays. It includes little, so that a task compiles in
// about a second.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kit/primitives.hpp"
#include "kit/status.hpp"

namespace nearlight::kit {

using Int32 = std::int32_t;

template <int Rank>
struct Shape {
  Index extents[Rank];

  NEARLIGHT_HOST_DEVICE Index operator[](int axis) const { return extents[axis]; }
  [[nodiscard]] NEARLIGHT_HOST_DEVICE Index elements() const {
    Index count = 1;
    for (const Index extent : extents) count *= extent;
    return count;
  }
};

template <typename... Extents>
Shape(Extents...) -> Shape<sizeof...(Extents)>;

/// A dense tensor, in the memory of the call's device.
template <typename T, int Rank>
struct Array {
  T* data;
  Shape<Rank> shape;
  Index strides[Rank];

  [[nodiscard]] NEARLIGHT_HOST_DEVICE Index size() const { return shape.elements(); }

  /// By place in memory.
  NEARLIGHT_HOST_DEVICE T& operator[](Index at) const { return data[at]; }

  template <typename... Indices>
  NEARLIGHT_HOST_DEVICE T& operator()(Indices... indices) const {
    static_assert(sizeof...(Indices) == Rank);
    Index at = 0;
    int axis = 0;
    ((at += indices * strides[axis++]), ...);
    return data[at];
  }
};

template <typename T>
bool holds(const DLTensor& tensor) {
  constexpr int kBool = 6;  // DLPack 0.6 has no name for it
  int code = std::is_signed_v<T> ? kDLInt : kDLUInt;
  if (std::is_floating_point_v<T>) code = kDLFloat;
  if (std::is_same_v<T, Bfloat16>) code = kDLBfloat;
  if (std::is_same_v<T, bool>) code = kBool;
  return tensor.dtype.code == code && tensor.dtype.bits == 8 * sizeof(T);
}

class Call {
 public:
  enum class Purpose : std::uint8_t { run, size_scratch };

  Call(const DLTensor* inputs, std::size_t input_count, const DLTensor* outputs, std::size_t output_count,
       const nearlight_task_context& context, Purpose purpose)
      : inputs_{inputs, input_count},
        outputs_{outputs, output_count},
        context_(&context),
        purpose_(purpose) {}

  [[nodiscard]] const nearlight_task_context& context() const { return *context_; }

  /// Tensors count from 0, in the order of task.toml.
  [[nodiscard]] const DLTensor& input_tensor(int number) const { return inputs_.at(number); }
  [[nodiscard]] const DLTensor& output_tensor(int number) const { return outputs_.at(number); }
  [[nodiscard]] int input_count() const { return static_cast<int>(inputs_.count); }
  [[nodiscard]] int output_count() const { return static_cast<int>(outputs_.count); }

  template <typename T, int Rank>
  [[nodiscard]] Array<T, Rank> input(int number) const {
    return typed<T, Rank>(input_tensor(number));
  }
  template <typename T, int Rank>
  [[nodiscard]] Array<T, Rank> output(int number) const {
    return typed<T, Rank>(output_tensor(number));
  }
  /// Of any rank, in the order of memory.
  template <typename T>
  [[nodiscard]] Array<T, 1> flat_input(int number) const {
    const DLTensor& tensor = input_tensor(number);
    Index count = 1;
    for (int axis = 0; axis < tensor.ndim; ++axis) count *= tensor.shape[axis];
    return {data_of<T>(tensor, tensor.ndim), {count}, {1}};
  }
  /// `T` is double or std::int64_t.
  template <typename T>
  [[nodiscard]] T scalar(int number) const {
    return *data_of<T>(input_tensor(number), 0);
  }

  /// If so, the call only learns how much scratch memory a run takes, and must touch no tensor.
  [[nodiscard]] bool only_sizes() const { return purpose_ == Purpose::size_scratch; }
  [[nodiscard]] std::size_t scratch_bytes() const { return used_; }

  /// Uninitialised memory from the workspace.
  template <typename T>
  Array<T, 1> scratch(Index count) {
    constexpr Index kAlignment = 256;
    const std::size_t offset = used_;
    used_ += static_cast<std::size_t>(round_up(count * Index{sizeof(T)}, kAlignment));
    if (only_sizes()) return {nullptr, {count}, {1}};
    if (used_ > context_->workspace_bytes) throw Failure("the workspace is too small");
    return {reinterpret_cast<T*>(static_cast<char*>(context_->workspace) + offset), {count}, {1}};
  }

 private:
  struct List {
    const DLTensor* tensors;
    std::size_t count;

    [[nodiscard]] const DLTensor& at(int number) const {
      if (static_cast<std::size_t>(number) >= count) {
        throw Failure("task.toml lists fewer arguments than this code takes");
      }
      return tensors[number];
    }
  };

  template <typename T>
  static T* data_of(const DLTensor& tensor, int rank) {
    if (!holds<T>(tensor)) throw Failure("task.toml gives a tensor another dtype than this code takes");
    if (tensor.ndim != rank) throw Failure("task.toml gives a tensor another rank than this code takes");
    return reinterpret_cast<T*>(static_cast<char*>(tensor.data) + tensor.byte_offset);
  }

  template <typename T, int Rank>
  static Array<T, Rank> typed(const DLTensor& tensor) {
    Array<T, Rank> array{data_of<T>(tensor, Rank), {}, {}};
    for (int axis = 0; axis < Rank; ++axis) {
      array.shape.extents[axis] = tensor.shape[axis];
      array.strides[axis] = tensor.strides[axis];
    }
    return array;
  }

  List inputs_;
  List outputs_;
  const nearlight_task_context* context_;
  Purpose purpose_;
  std::size_t used_ = 0;
};

}  // namespace nearlight::kit

/// Exports `compute(Call&)` under the interface of nearlight/task.h.
#define NEARLIGHT_ENTRY(compute)                                                              \
  int nearlight_task_run(const DLTensor* inputs, size_t input_count, const DLTensor* outputs, \
                         size_t output_count, const nearlight_task_context* context) {        \
    using nearlight::kit::Call;                                                               \
    Call call(inputs, input_count, outputs, output_count, *context, Call::Purpose::run);      \
    return nearlight::kit::status_of(*context, [&] { compute(call); });                       \
  }

/// The same for code that takes scratch memory. It is also called where `only_sizes()`.
#define NEARLIGHT_ENTRY_WITH_SCRATCH(compute)                                                               \
  NEARLIGHT_ENTRY(compute)                                                                                  \
  int nearlight_task_workspace(const DLTensor* inputs, size_t input_count, const DLTensor* outputs,         \
                               size_t output_count, const nearlight_task_context* context, size_t* bytes) { \
    using nearlight::kit::Call;                                                                             \
    Call call(inputs, input_count, outputs, output_count, *context, Call::Purpose::size_scratch);           \
    return nearlight::kit::status_of(*context, [&] {                                                        \
      compute(call);                                                                                        \
      *bytes = call.scratch_bytes();                                                                        \
    });                                                                                                     \
  }
