// `nearlight::sol::convnextv2_backward` as the PyTorch extension that SOL-ExecBench builds and calls.
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/utils/pybind.h>
#if NEARLIGHT_HAS_CUDA
#include <c10/cuda/CUDAStream.h>
#endif

#include <string>

#include "nearlight/sol.hpp"

#ifndef NEARLIGHT_PRECISION
#define NEARLIGHT_PRECISION accurate
#endif

namespace nearlight::sol {
namespace {

constexpr std::size_t kTensorInputs = 21;
constexpr std::size_t kInputs = kTensorInputs + 2;
constexpr std::size_t kGradients = 11;

TensorView view_of(const pybind11::args& arguments, std::size_t index) {
  const auto refuse = [&](const char* need) {
    return pybind11::type_error("argument " + std::to_string(index + 1) + " must be " + need);
  };
  pybind11::detail::make_caster<at::Tensor> caster;
  if (!caster.load(arguments[index], false)) throw refuse("a tensor");
  const at::Tensor& tensor = caster;
  if (tensor.scalar_type() != at::kFloat) throw refuse("float32");
  if (!tensor.is_cuda() && !tensor.is_cpu()) throw refuse("on a GPU or the CPU");
  return {.data = tensor.data_ptr(),
          .device = tensor.is_cuda() ? Device::cuda(tensor.get_device()) : Device::cpu(),
          .shape = Dims(std::span(tensor.sizes().data(), tensor.sizes().size())),
          .strides = Dims(std::span(tensor.strides().data(), tensor.strides().size()))};
}

// The members of both structs are in the problem's order.
template <std::size_t... Index>
ConvNextV2Inputs inputs_of(const pybind11::args& arguments, std::index_sequence<Index...> /*tensors*/) {
  return {view_of(arguments, Index)..., arguments[kTensorInputs].cast<double>(),
          arguments[kTensorInputs + 1].cast<double>()};
}

template <std::size_t... Index>
ConvNextV2Gradients gradients_of(const pybind11::args& arguments, std::index_sequence<Index...> /*tensors*/) {
  return {view_of(arguments, kInputs + Index)...};
}

StreamView current_stream([[maybe_unused]] Device device) {
#if NEARLIGHT_HAS_CUDA
  if (device.is_cuda()) return {c10::cuda::getCurrentCUDAStream(device.index).stream()};
#endif
  return {};
}

void run(const pybind11::args& arguments) {
  if (arguments.size() != kInputs + kGradients) {
    throw pybind11::type_error("run takes the 23 inputs and then the 11 gradients, but got " +
                               std::to_string(arguments.size()) + " arguments");
  }
  const ConvNextV2Inputs inputs = inputs_of(arguments, std::make_index_sequence<kTensorInputs>());
  const ConvNextV2Gradients gradients = gradients_of(arguments, std::make_index_sequence<kGradients>());
  const Options options{.precision = convnext::Precision::NEARLIGHT_PRECISION};
  const std::size_t bytes = convnextv2_backward_workspace_bytes(inputs, gradients, options);
  // The allocator reuses this only in stream order, so it may be dropped on return.
  const at::Tensor workspace = at::empty({static_cast<std::int64_t>(bytes)},
                                         arguments[0].cast<at::Tensor>().options().dtype(at::kByte));
  convnextv2_backward(inputs, gradients,
                      {current_stream(inputs.grad_output.device), workspace.data_ptr(), bytes}, options);
}

}  // namespace
}  // namespace nearlight::sol

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("run", &nearlight::sol::run); }
