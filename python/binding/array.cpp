#include "array.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <array>
#include <unordered_map>
#include <utility>

#include "call.hpp"
#include "nearlight/dlpack.hpp"

namespace nearlight::binding {
namespace {

const Kind& kind_of(const Name& name, nb::handle value) {
  static auto& known = *new std::unordered_map<PyObject*, Kind>;  // never destroyed: Python is gone by then
  const nb::handle type = value.type();
  if (const auto found = known.find(type.ptr()); found != known.end()) return found->second;

  const nb::object python = nb::module_::import_("nearlight._arrays").attr("kind_of")(type);
  if (python.is_none()) {
    name.fail(PyExc_TypeError, "must be a PyTorch, NumPy or CuPy array, or another with __dlpack__, but is " +
                                   name_of_type(value));
  }
  Kind kind{.python = python,
            .name = text_of(python.attr("name")),
            .capsule_of = python.attr("capsule_of"),
            .is_torch = nb::cast<bool>(python.attr("is_torch")),
            .is_foreign = nb::cast<bool>(python.attr("is_foreign")),
            .has_own_stream = nb::cast<bool>(python.attr("has_own_stream"))};
  if (const nb::object table = python.attr("exchange_table"); !table.is_none()) {
    const auto* api =
        static_cast<DLPackExchangeAPI*>(nb::cast<nb::capsule>(table).data("dlpack_exchange_api"));
    if (api->header.version.major == DLPACK_MAJOR_VERSION && api->dltensor_from_py_object_no_sync != nullptr)
      kind.table = api;
  }
  return known.emplace(type.inc_ref().ptr(), std::move(kind)).first->second;
}

/// What each tensor of a list is asked for. An interned name finds its attribute in the type's cache.
struct TensorAttributes {
  nb::handle storage_offset = PyUnicode_InternFromString("storage_offset");
  nb::handle is_conj = PyUnicode_InternFromString("is_conj");
  nb::handle is_neg = PyUnicode_InternFromString("is_neg");
  nb::handle requires_grad = PyUnicode_InternFromString("requires_grad");
};

const TensorAttributes& attributes() {
  static const TensorAttributes names;
  return names;
}

bool asks(nb::handle answer) { return answer.ptr() == Py_True; }

DType integers_of(std::int64_t itemsize) {
  return itemsize == 8 ? DType::i64 : itemsize == 4 ? DType::i32 : itemsize == 2 ? DType::i16 : DType::i8;
}

/// False for a tensor that the array's kind has to describe, or to refuse.
bool adopt(Array& array, const DLTensor& tensor) {
  try {
    array.view = to_view(tensor);
  } catch (const InvalidArgument&) {
    return false;
  }
  array.dtype = nb::borrow(python_name(array.view.dtype));
  array.itemsize = static_cast<std::int64_t>(size_of(array.view.dtype));
  array.byte_strides = array.view.strides;
  for (std::size_t axis = 0; axis < array.view.rank(); ++axis) array.byte_strides[axis] *= array.itemsize;
  if (!array.kind->is_torch || array.view.elements() == 0) return true;
  // PyTorch adds a view's offset even to the null address of a tensor that has no memory.
  constexpr std::uintptr_t kBeyondEveryOffset = std::uintptr_t{1} << 44U;
  if (reinterpret_cast<std::uintptr_t>(array.view.data) >= kBeyondEveryOffset) return true;
  const auto offset =
      nb::cast<std::intptr_t>(array.native.attr(attributes().storage_offset)()) * array.itemsize;
  return array.view.data != nullptr && reinterpret_cast<std::intptr_t>(array.view.data) != offset;
}

bool read_through_dlpack(Array& array) {
  const Kind& kind = *array.kind;
  if (kind.table != nullptr) {
    DLTensor tensor;
    if (kind.table->dltensor_from_py_object_no_sync(array.native.ptr(), &tensor) == 0)
      return adopt(array, tensor);
    PyErr_Clear();
    return false;
  }
  if (kind.capsule_of.is_none()) return false;
  try {
    array.capsule = call_python(kind.capsule_of, array.native);
  } catch (const nb::python_error& error) {
    if (kind.is_foreign || !error.matches(PyExc_Exception)) throw;
    return false;
  }
  // The capsule stays unused, so that it frees its tensor itself.
  const auto capsule = nb::cast<nb::capsule>(array.capsule);
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned") == 0) {
    array.writable = !kind.is_foreign;  // it cannot tell, and JAX's arrays are not
    return adopt(array, static_cast<DLManagedTensor*>(capsule.data("dltensor"))->dl_tensor);
  }
  const auto* managed = static_cast<DLManagedTensorVersioned*>(capsule.data());
  if (managed->version.major != DLPACK_MAJOR_VERSION) return false;
  array.writable = (managed->flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED)) == 0;
  return adopt(array, managed->dl_tensor);
}

void read_description(const Name& name, Array& array) {
  const nb::object told = call_python(array.kind->python.attr("describe"),
                                      std::string(name.operation) + ": " + name.label(), array.native);
  array.view = {.data = reinterpret_cast<void*>(nb::cast<std::uintptr_t>(told[0])),
                .device = device_at(nb::cast<std::optional<int>>(told[1])),
                .shape = dims_of(told[4])};
  array.dtype = told[2];
  array.itemsize = nb::cast<std::int64_t>(told[3]);
  array.view.strides = array.byte_strides = dims_of(told[5]);
  array.writable = nb::cast<bool>(told[6]);
  array.is_plain = nb::cast<bool>(told[7]);
  array.view.dtype = integers_of(array.itemsize);
  const auto dtype = nb::cast<std::string_view>(array.dtype);
  for (const detail::DLPackType& known : detail::kDLPackTypes) {
    if (name_of(known.dtype) == dtype) array.view.dtype = known.dtype;
  }
  const std::int64_t size = std::max<std::int64_t>(array.itemsize, 1);
  for (std::size_t axis = 0; axis < array.view.rank(); ++axis) {
    array.has_odd_strides = array.has_odd_strides || array.byte_strides[axis] % size != 0;
    array.view.strides[axis] /= size;
  }
}

void refuse_gradient(const Name& name, const Array& array) {
  if (array.needs_grad) {
    name.fail(PyExc_ValueError,
              "requires grad, but " + std::string(name.operation) + " has no gradient; detach it first");
  }
}

}  // namespace

std::string Name::label() const {
  return index < 0 ? std::string(argument) : std::string(argument) + "[" + std::to_string(index) + "]";
}

void Name::fail(PyObject* exception, std::string_view complaint) const {
  PyErr_SetString(exception,
                  (std::string(operation) + ": " + label() + " " + std::string(complaint)).c_str());
  throw nb::python_error();
}

std::string text_of(nb::handle value) { return nb::str(value).c_str(); }

std::string name_of_type(nb::handle value) { return text_of(value.type().attr("__name__")); }

nb::tuple tuple_of(const Dims& dims) {
  auto tuple = nb::steal<nb::tuple>(PyTuple_New(static_cast<Py_ssize_t>(dims.size())));
  if (!tuple.is_valid()) throw nb::python_error();
  Py_ssize_t axis = 0;
  for (const std::int64_t value : dims) PyTuple_SetItem(tuple.ptr(), axis++, nb::int_(value).release().ptr());
  return tuple;
}

Dims dims_of(nb::handle numbers) {
  std::vector<std::int64_t> values;
  for (const nb::handle number : nb::tuple(numbers)) values.push_back(nb::cast<std::int64_t>(number));
  return Dims(values);
}

nb::handle python_name(DType dtype) {
  static std::array<PyObject*, detail::kDLPackTypes.size()> names{};
  PyObject*& name = names.at(static_cast<std::size_t>(dtype));
  if (name == nullptr) name = PyUnicode_InternFromString(std::string(name_of(dtype)).c_str());
  return name;
}

Array Array::empty(const Dims& shape, nb::handle of_dtype) const {
  const bool takes_its_own = of_dtype.is_none() && kind->is_foreign;
  return read_memory({"empty", "a result"}, call_python(kind->python.attr("empty"), native, tuple_of(shape),
                                                        takes_its_own ? nb::handle(dtype) : of_dtype));
}

nb::object Array::result(const Array& made) const {
  return kind->is_foreign ? call_python(kind->python.attr("result"), native, made.native) : made.native;
}

StreamView Array::stream() const {
  if (!view.device.is_cuda()) return {};
  return stream_at(
      nb::cast<std::uintptr_t>(call_python(kind->python.attr("stream"), native, view.device.index)));
}

void Array::mark_written() const {
  if (stands_for.is_valid()) stands_for[nb::ellipsis()] = native;
  call_python(kind->python.attr("mark_written"), native);
}

Array read_memory(const Name& name, nb::handle value) {
  Array array;
  array.native = nb::borrow(value);
  array.kind = &kind_of(name, value);
  if (!read_through_dlpack(array)) read_description(name, array);
  return array;
}

std::optional<TensorView> peek(nb::handle array) {
  const DLPackExchangeAPI* const table = kind_of({"peek", "array"}, array).table;
  if (table == nullptr) return std::nullopt;
  DLTensor tensor;
  if (table->dltensor_from_py_object_no_sync(array.ptr(), &tensor) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  try {
    return to_view(tensor);
  } catch (const InvalidArgument&) {
    return std::nullopt;
  }
}

Array read(const Name& name, nb::handle value) {
  Array array = read_memory(name, value);
  const bool is_complex = array.view.dtype == DType::c64 || array.view.dtype == DType::c128;
  // The CPU reads a complex number as its two parts.
  const std::int64_t alignment = array.itemsize / (is_complex && !array.view.device.is_cuda() ? 2 : 1);
  if (alignment > 0 && reinterpret_cast<std::intptr_t>(array.view.data) % alignment != 0)
    array.is_plain = false;
  if (array.kind->is_torch) {
    const bool may_be_complex = is_complex || array.view.dtype == DType::i32;  // which stands for complex32
    // DLPack's table gives the memory of a lazy view without a word.
    array.conjugated = may_be_complex && asks(value.attr(attributes().is_conj)());
    if (asks(value.attr(attributes().is_neg)())) array.is_plain = false;
  }
  array.has_odd_strides = array.has_odd_strides && array.is_plain;
  array.is_plain = array.is_plain && !array.has_odd_strides;
  return array;
}

Array plain(const Name& name, Array array) {
  if (array.is_plain) return array;
  if (array.kind->is_foreign) name.fail(PyExc_ValueError, "must start at a multiple of its element size");
  Array copy = read(name, call_python(array.kind->python.attr("plain_copy"), array.native));
  copy.needs_grad = array.needs_grad;
  return copy;
}

Array Reader::raw(const Name& name, nb::handle value) {
  Array array = read(name, value);
  if (!array.kind->is_torch) return array;
  const nb::object& torch = array.kind->python;
  if (!std::exchange(has_asked_torch_, true))
    may_have_tangents_ = asks(call_python(torch.attr("begin_call"), name.operation));
  array.needs_grad = (may_have_tangents_ || asks(value.attr(attributes().requires_grad))) &&
                     asks(call_python(torch.attr("needs_grad"), value));
  return array;
}

Array Reader::values(const Name& name, nb::handle value, nb::handle dtypes) {
  Array array = raw(name, value);
  require_dtype(name, array, dtypes);
  return plain(name, std::move(array));
}

Array Reader::source(const Name& name, nb::handle value, nb::handle dtypes) {
  Array array = values(name, value, dtypes);
  refuse_gradient(name, array);
  return array.conjugated ? read(name, array.native.attr("resolve_conj")()) : array;
}

void require_dtype(const Name& name, const Array& array, nb::handle dtypes) {
  if (PySequence_Contains(dtypes.ptr(), array.dtype.ptr()) == 1) return;
  name.fail(PyExc_TypeError, (nb::len(dtypes) > 1 ? "must be one of " : "must be ") +
                                 text_of(nb::str(", ").attr("join")(dtypes)) + ", but is " +
                                 text_of(array.dtype));
}

Array destination(const Name& name, Array array) {
  if (!array.writable) name.fail(PyExc_ValueError, "must be writable, but is read-only");
  if (array.is_plain && !array.conjugated) return array;
  if (!array.has_odd_strides || array.view.device.is_cuda()) {
    name.fail(PyExc_ValueError,
              "must be plain memory, not a conjugated, negated, byte-swapped or misaligned view");
  }
  // Its complex numbers are not whole elements apart, as a record's are.
  Array copy = plain(name, array);
  copy.stands_for = array.native;
  return copy;
}

void require_alike(const Name& name, const Array& array, std::string_view leader_name, const Array& leader,
                   bool any_dtype) {
  const auto fail = [&](PyObject* exception, const std::string& wanted, const std::string& given) {
    name.fail(exception, "must be " + wanted + " like " + std::string(leader_name) + ", but is " + given);
  };
  if (array.kind != leader.kind && array.kind->name != leader.kind->name)
    fail(PyExc_TypeError, "a " + leader.kind->name, "a " + array.kind->name);
  if (!any_dtype && !array.dtype.equal(leader.dtype))
    fail(PyExc_TypeError, text_of(leader.dtype), text_of(array.dtype));
  if (array.view.device != leader.view.device)
    fail(PyExc_ValueError, "on " + to_string(leader.view.device), "on " + to_string(array.view.device));
  if (array.kind->has_own_stream && array.stream().handle != leader.stream().handle)
    name.fail(PyExc_ValueError, "must belong to the same stream as " + std::string(leader_name));
}

void bind_arrays(nb::module_& module) {
  using Text = std::string_view;
  const auto any = nb::arg().none();
  nb::class_<Array>(module, "Array")
      .def_ro("native", &Array::native)
      .def_ro("dtype", &Array::dtype)
      .def_ro("conjugated", &Array::conjugated)
      .def_ro("needs_grad", &Array::needs_grad)
      .def_prop_ro("kind", [](const Array& array) { return array.kind->python; })
      .def_prop_ro("shape", [](const Array& array) { return tuple_of(array.view.shape); })
      .def_ro("itemsize", &Array::itemsize)
      .def_prop_ro("byte_strides", [](const Array& array) { return tuple_of(array.byte_strides); })
      .def_prop_ro("cuda_index",
                   [](const Array& array) {
                     return array.view.device.is_cuda() ? std::optional(array.view.device.index)
                                                        : std::nullopt;
                   })
      .def("stream",
           [](const Array& array) { return reinterpret_cast<std::uintptr_t>(array.stream().handle); })
      .def(
          "empty",
          [](const Array& array, nb::handle shape, nb::handle dtype) {
            return array.empty(dims_of(shape), dtype);
          },
          nb::arg("shape"), nb::arg("dtype") = nb::none())
      .def("result", &Array::result)
      .def("mark_written", &Array::mark_written);
  module.def(
      "take_raw",
      [](Text operation, Text name, nb::handle value) { return Reader().raw({operation, name}, value); },
      nb::arg(), nb::arg(), any);
  module.def(
      "take",
      [](Text operation, Text name, nb::handle value, nb::handle dtypes) {
        return Reader().values({operation, name}, value, dtypes);
      },
      nb::arg(), nb::arg(), any, nb::arg());
  module.def(
      "take_source",
      [](Text operation, Text name, nb::handle value, nb::handle dtypes) {
        return Reader().source({operation, name}, value, dtypes);
      },
      nb::arg(), nb::arg(), any, nb::arg());
  module.def(
      "take_destination",
      [](Text operation, Text argument, nb::handle value, nb::handle dtypes) {
        const Name name{operation, argument};
        Array array = Reader().raw(name, value);
        require_dtype(name, array, dtypes);
        refuse_gradient(name, array);
        return destination(name, std::move(array));
      },
      nb::arg(), nb::arg(), any, nb::arg());
  module.def(
      "require_alike",
      [](Text operation, Text name, const Array& array, Text leader_name, const Array& leader,
         bool any_dtype) { require_alike({operation, name}, array, leader_name, leader, any_dtype); },
      nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg("any_dtype") = false);
}

}  // namespace nearlight::binding
