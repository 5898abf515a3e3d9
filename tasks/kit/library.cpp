#include "kit/library.hpp"

#include "nearlight/dlpack.hpp"

namespace nearlight::kit {

TensorView input_view(const Call& call, int number) { return to_view(call.input_tensor(number)); }

TensorView output_view(const Call& call, int number) { return to_view(call.output_tensor(number)); }

TensorView reshaped(const TensorView& tensor, const Dims& shape) {
  TensorView result = TensorView::row_major(tensor.data, tensor.dtype, tensor.device, shape);
  if (!tensor.is_row_major() || result.elements() != tensor.elements()) {
    throw InvalidArgument("cannot view shape " + to_string(tensor.shape) + " as " + to_string(shape));
  }
  return result;
}

TensorView narrowed(TensorView tensor, std::size_t axis, Index first, Index extent) {
  tensor.data = static_cast<char*>(tensor.data) +
                (first * tensor.strides[axis] * static_cast<Index>(size_of(tensor.dtype)));
  tensor.shape[axis] = extent;
  return tensor;
}

TensorView unread_fault(Call& call) {
  return TensorView::row_major(call.scratch<std::int64_t>(1).data, DType::i64, output_view(call, 0).device,
                               {});
}

}  // namespace nearlight::kit
