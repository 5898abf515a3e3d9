#include "kit/entry.hpp"

#include "nearlight/dlpack.hpp"

namespace nearlight::kit {

TensorView TensorList::next() {
  if (rest_.empty()) throw InvalidArgument("task.toml lists fewer arguments than this code takes");
  const DLTensor& tensor = rest_.front();
  rest_ = rest_.subspan(1);
  return to_view(tensor);
}

double TensorList::next_scalar() {
  const TensorView view = next();
  if (view.rank() != 0 || view.dtype != DType::f64 || view.device.is_cuda()) {
    throw InvalidArgument("task.toml lists a tensor where this code takes a float64 scalar");
  }
  return *static_cast<const double*>(view.data);
}

}  // namespace nearlight::kit
