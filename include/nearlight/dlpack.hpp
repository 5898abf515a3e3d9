// Between DLPack's tensors and Nearlight's views. Header-only, so it follows the caller's DLPack, 0.6 or 1.x.
#pragma once

#include <dlpack/dlpack.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>

#include "nearlight/error.hpp"
#include "nearlight/tensor.hpp"

namespace nearlight {
namespace detail {

struct DLPackType {
  DType dtype;
  std::uint8_t code;
  std::uint8_t bits;
};

inline constexpr std::uint8_t kDLPackBool = 6;  // DLPack 0.6 has no name for it

inline constexpr std::array<DLPackType, 12> kDLPackTypes{{
    {DType::f32, kDLFloat, 32},
    {DType::f16, kDLFloat, 16},
    {DType::bf16, kDLBfloat, 16},
    {DType::f64, kDLFloat, 64},
    {DType::c64, kDLComplex, 64},
    {DType::c128, kDLComplex, 128},
    {DType::i8, kDLInt, 8},
    {DType::i16, kDLInt, 16},
    {DType::i32, kDLInt, 32},
    {DType::i64, kDLInt, 64},
    {DType::u8, kDLUInt, 8},
    {DType::boolean, kDLPackBool, 8},
}};

inline DType dtype_from(DLDataType given) {
  for (const DLPackType& known : kDLPackTypes) {
    if (given.code == known.code && given.bits == known.bits && given.lanes == 1) return known.dtype;
  }
  throw InvalidArgument("unsupported DLPack dtype (code " + std::to_string(given.code) + ", " +
                        std::to_string(given.bits) + " bits, " + std::to_string(given.lanes) + " lanes)");
}

inline Device device_from(const DLDevice& given) {
  // A newer producer may store a value that this header's enumeration cannot hold.
  std::int32_t type = 0;
  static_assert(sizeof(type) == sizeof(given.device_type));
  std::memcpy(&type, &given.device_type, sizeof(type));
  if (type == kDLCPU || type == kDLCUDAHost) return Device::cpu();
  if (type == kDLCUDA || type == kDLCUDAManaged) return Device::cuda(given.device_id);
  throw InvalidArgument("unsupported DLPack device type " + std::to_string(type) + "; expected CPU or CUDA");
}

}  // namespace detail

/// A view of the same memory; null strides mean row-major. Throws InvalidArgument for a malformed tensor, or
/// a dtype or device that Nearlight does not know.
inline TensorView to_view(const DLTensor& tensor) {
  if (tensor.ndim < 0 || (tensor.ndim > 0 && tensor.shape == nullptr)) {
    throw InvalidArgument("DLPack tensor of rank " + std::to_string(tensor.ndim) + " without a valid shape");
  }
  const auto rank = static_cast<std::size_t>(tensor.ndim);
  TensorView view{
      .data = tensor.data == nullptr ? nullptr : static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
      .dtype = detail::dtype_from(tensor.dtype),
      .device = detail::device_from(tensor.device),
      .shape = Dims(std::span<const std::int64_t>(tensor.shape, rank))};
  view.strides = tensor.strides == nullptr ? row_major_strides(view.shape)
                                           : Dims(std::span<const std::int64_t>(tensor.strides, rank));
  return view;
}

/// The result points into `view` for its shape and strides, so `view` must outlive it and not move.
inline DLTensor to_dltensor(TensorView& view) {
  if (view.strides.size() != view.rank()) {
    throw InvalidArgument("to_dltensor: shape " + to_string(view.shape) + " does not go with strides " +
                          to_string(view.strides));
  }
  DLDataType dtype{};
  for (const detail::DLPackType& known : detail::kDLPackTypes) {
    if (known.dtype == view.dtype) dtype = {known.code, known.bits, 1};
  }
  return {.data = view.data,
          .device = {view.device.is_cuda() ? kDLCUDA : kDLCPU, view.device.is_cuda() ? view.device.index : 0},
          .ndim = static_cast<std::int32_t>(view.rank()),
          .dtype = dtype,
          .shape = view.shape.data(),
          .strides = view.strides.data(),
          .byte_offset = 0};
}

}  // namespace nearlight
