// The usual cases of `unchanged_layers` and `parameters_of` in nearlight._block, which every call of a
// patched block asks, and the key of its route. Whatever is not plainly the same is left to Python.
#include <algorithm>
#include <array>
#include <vector>

#include "call.hpp"

namespace nearlight::binding {
namespace {

struct ModuleAttributes {
  nb::handle dict = PyUnicode_InternFromString("__dict__");
  nb::handle modules = PyUnicode_InternFromString("_modules");
  nb::handle parameters = PyUnicode_InternFromString("_parameters");
  nb::handle training = PyUnicode_InternFromString("training");
  nb::handle requires_grad = PyUnicode_InternFromString("requires_grad");
  nb::handle is_neg = PyUnicode_InternFromString("is_neg");
  std::array<nb::handle, 4> hooks{
      PyUnicode_InternFromString("_forward_hooks"), PyUnicode_InternFromString("_forward_pre_hooks"),
      PyUnicode_InternFromString("_backward_hooks"), PyUnicode_InternFromString("_backward_pre_hooks")};
};

const ModuleAttributes& module_attributes() {
  static const ModuleAttributes names;
  return names;
}

/// The fields of a `Layer`.
enum class Field : std::uint8_t { parent, name, path, methods, children, values, tensors, absent };

template <class Index>
nb::handle item(nb::handle tuple, Index index) {
  return PyTuple_GetItem(tuple.ptr(), static_cast<Py_ssize_t>(index));
}

template <class Test>
bool holds_for_all(nb::handle tuple, const Test& test) {
  for (Py_ssize_t index = PyTuple_Size(tuple.ptr()); index-- > 0;) {
    if (!test(item(tuple, index))) return false;
  }
  return true;
}

/// Null if it is missing.
nb::handle entry(nb::handle dict, nb::handle key) {
  return dict.is_valid() ? PyDict_GetItem(dict.ptr(), key.ptr()) : nullptr;
}

bool has_size(nb::handle dict, Py_ssize_t size) {
  return dict.is_valid() && nb::isinstance<nb::dict>(dict) && PyDict_Size(dict.ptr()) == size;
}

bool has_its_attributes(nb::handle module, nb::handle own, nb::handle layer, nb::handle objects) {
  const auto is_equal = [&](nb::handle pair) {
    const nb::object now = nb::getattr(module, item(pair, 0), nb::none());
    const nb::handle then = item(pair, 1);
    return now.is(then) || (now.type().is(then.type()) && now.equal(then));
  };
  const auto is_same = [&](nb::handle pair) {
    return nb::getattr(module, item(pair, 0), nb::handle(Py_False)).is(item(pair, 1));
  };
  const auto is_there = [&](nb::handle name) { return !nb::getattr(module, name, nb::none()).is_none(); };
  return holds_for_all(item(layer, Field::methods), [&](nb::handle name) { return !entry(own, name); }) &&
         holds_for_all(item(layer, Field::values), is_equal) && holds_for_all(objects, is_same) &&
         holds_for_all(item(layer, Field::tensors), is_there) &&
         holds_for_all(item(layer, Field::absent),
                       [&](nb::handle name) { return !nb::hasattr(module, name); });
}

nb::object same_layers(nb::handle block, const nb::tuple& layers, const nb::tuple& kinds,
                       const nb::tuple& objects, bool reads_training) {
  const ModuleAttributes& names = module_attributes();
  nb::list modules;
  std::vector<nb::object> children;
  children.reserve(layers.size());
  for (const nb::handle layer : layers) {
    const std::size_t index = children.size();
    const bool is_block = index == 0;
    const nb::object module =
        nb::borrow(is_block ? block
                            : entry(children.at(nb::cast<std::size_t>(item(layer, Field::parent))),
                                    item(layer, Field::name)));
    if (!is_block && !(module.is_valid() && module.type().is(item(kinds, index)))) return nb::none();
    const nb::object own = nb::getattr(module, names.dict);
    const auto is_empty = [&](nb::handle hooks) { return has_size(entry(own, hooks), 0); };
    children.push_back(nb::borrow(entry(own, names.modules)));
    if (!has_size(children.back(), nb::cast<Py_ssize_t>(item(layer, Field::children))) ||
        !(is_block || std::ranges::all_of(names.hooks, is_empty)) ||
        (reads_training && !nb::getattr(module, names.training).is(nb::getattr(block, names.training))) ||
        !has_its_attributes(module, own, layer, item(objects, index)))
      return nb::none();
    modules.append(module);
  }
  return modules;
}

bool has_shape(const TensorView& view, nb::handle shape) {
  if (PyTuple_Size(shape.ptr()) != std::ssize(view.shape)) return false;
  Py_ssize_t axis = 0;
  return std::ranges::all_of(view.shape, [&](std::int64_t extent) {
    return PyLong_AsLongLong(item(shape, axis++).ptr()) == extent;
  });
}

/// `places` are a recipe's parameters. Each must be of a `plain` type, on x's device, and have x's dtype or,
/// under autocast, float32.
nb::object same_parameters(const nb::list& modules, const nb::tuple& places, nb::handle x, bool autocast,
                           const nb::tuple& plain) {
  const std::optional<TensorView> image = peek(x);
  if (!image) return nb::none();
  nb::list parameters;
  for (const nb::handle place : places) {
    if (place.is_none()) {
      parameters.append(place);
      continue;
    }
    const nb::object own =
        nb::getattr(modules[nb::cast<std::size_t>(item(place, 0))], module_attributes().parameters);
    const nb::handle parameter = entry(own, item(place, 1));
    if (!parameter.is_valid() ||
        holds_for_all(plain, [&](nb::handle kind) { return !parameter.type().is(kind); }))
      return nb::none();
    const std::optional<TensorView> view = peek(parameter);
    if (!view || view->device != image->device || !has_shape(*view, item(place, 2)) ||
        !(view->dtype == image->dtype || (autocast && view->dtype == DType::f32)))
      return nb::none();
    parameters.append(parameter);
  }
  return parameters;
}

/// Whether each reader gives the very object that stands at its place in `values`.
bool reads_same_objects(const nb::list& readers, const nb::list& values) {
  for (std::size_t index = readers.size(); index-- > 0;) {
    if (!readers[index]().is(values[index])) return false;
  }
  return true;
}

/// Equal for two calls only if their tensors differ in nothing but their values and addresses. None if one of
/// them cannot be described at once.
nb::object fingerprint(nb::handle x, const nb::list& parameters) {
  constexpr std::uintptr_t kImageAlignment = 16;
  constexpr std::size_t kUsualLength = 96;
  const ModuleAttributes& names = module_attributes();
  std::vector<std::int64_t> numbers;
  numbers.reserve(kUsualLength);
  const auto add = [&](nb::handle tensor) {
    const std::optional<TensorView> view = peek(tensor);
    if (!view) return false;
    numbers.insert(numbers.end(), {static_cast<std::int64_t>(view->dtype), std::ssize(view->shape),
                                   nb::getattr(tensor, names.requires_grad).is(nb::handle(Py_True)) ? 1 : 0});
    numbers.insert(numbers.end(), view->shape.begin(), view->shape.end());
    numbers.insert(numbers.end(), view->strides.begin(), view->strides.end());
    if (!tensor.is(x)) return true;
    numbers.push_back(view->device.is_cuda() ? view->device.index : -1);  // the parameters' is the same
    return reinterpret_cast<std::uintptr_t>(view->data) % kImageAlignment == 0 &&
           !x.attr(names.is_neg)().is(nb::handle(Py_True));
  };
  if (!add(x)) return nb::none();
  for (const nb::handle parameter : parameters) {
    if (!parameter.is_none() && !add(parameter)) return nb::none();
  }
  return nb::bytes(numbers.data(), numbers.size() * sizeof(std::int64_t));
}

}  // namespace

void bind_layers(nb::module_& module) {
  module.def("same_layers", same_layers);
  module.def("same_parameters", same_parameters);
  module.def("reads_same_objects", reads_same_objects);
  module.def("fingerprint", fingerprint);
}

}  // namespace nearlight::binding
