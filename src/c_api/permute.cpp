#include "nearlight/permute.h"

#include <algorithm>
#include <vector>

#include "c_api/call.hpp"
#include "nearlight/dlpack.hpp"
#include "nearlight/permute.hpp"

namespace nearlight::c_api {
namespace {

constexpr int kByteBits = 8;

bool operator==(DLDataType a, DLDataType b) {
  return a.code == b.code && a.bits == b.bits && a.lanes == b.lanes;
}

/// Whether both have one dtype of whole bytes that has no DType.
bool are_opaque(const DLTensor& to, const DLTensor& from) {
  const auto is_theirs = [&](const detail::DLPackType& known) {
    return from.dtype == DLDataType{known.code, known.bits, 1};
  };
  const int bits = from.dtype.bits * from.dtype.lanes;
  return to.dtype == from.dtype && bits > 0 && bits % kByteBits == 0 &&
         std::ranges::none_of(detail::kDLPackTypes, is_theirs);
}

Dims with_last(const Dims& dims, std::int64_t last) {
  std::vector<std::int64_t> longer(dims.begin(), dims.end());
  longer.push_back(last);
  return Dims(longer);
}

/// The tensor with a last axis of its elements' bytes.
TensorView as_bytes(const Call& call, std::string_view name, DLTensor tensor) {
  const int size = tensor.dtype.bits * tensor.dtype.lanes / kByteBits;
  tensor.dtype = {kDLUInt, kByteBits, 1};
  TensorView view = call.view(name, &tensor);
  for (std::size_t axis = 0; axis < view.rank(); ++axis) {
    if (__builtin_mul_overflow(view.strides[axis], size, &view.strides[axis]))
      call.fail(name, "must fit in memory");
  }
  view.shape = with_last(view.shape, size);
  view.strides = with_last(view.strides, 1);
  return view;
}

struct Operands {
  TensorView to;
  TensorView from;
  bool opaque = false;
};

Operands read_operands(const Call& call, const DLTensor* to, const DLTensor* from) {
  if (!are_opaque(call.required("to", to), call.required("from", from)))
    return {call.view("to", to), call.view("from", from)};
  return {as_bytes(call, "to", *to), as_bytes(call, "from", *from), true};
}

}  // namespace

extern "C" nearlight_status nearlight_strided_copy(const DLTensor* to, const DLTensor* from,
                                                   const nearlight_options* options, void* stream) {
  return guarded([&] {
    const Call call("strided_copy", options);
    const Operands operands = read_operands(call, to, from);
    strided_copy(operands.to, operands.from, {stream}, {call.variant()});
  });
}

extern "C" nearlight_status nearlight_permute(const DLTensor* to, const DLTensor* from, const int64_t* order,
                                              const nearlight_options* options, void* stream) {
  return guarded([&] {
    const Call call("permute", options);
    const Operands operands = read_operands(call, to, from);
    if (from->ndim > 0) call.required("order", order);
    const Dims axes(std::span(order, static_cast<std::size_t>(from->ndim)));
    permute(operands.to, operands.from, operands.opaque ? with_last(axes, from->ndim) : axes, {stream},
            {call.variant()});
  });
}

}  // namespace nearlight::c_api
