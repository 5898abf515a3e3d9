// A caller's array of any library as a TensorView. What differs between the libraries is in
// nearlight._arrays.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "daemon.hpp"
#include "nearlight/tensor.hpp"

struct DLPackExchangeAPI;

namespace nearlight::binding {

namespace nb = nanobind;

/// An argument, for messages.
struct Name {
  std::string_view operation;
  std::string_view argument;
  std::ptrdiff_t index = -1;  ///< in a list

  [[nodiscard]] std::string label() const;
  [[noreturn]] void fail(PyObject* exception, std::string_view complaint) const;
};

/// A `nearlight._arrays.Kind`, with the answers that never change.
struct Kind {
  nb::object python;
  std::string name;
  const DLPackExchangeAPI* table = nullptr;
  nb::object capsule_of;  ///< may be None
  bool is_torch = false;
  bool is_foreign = false;
  bool has_own_stream = false;
};

/// It keeps the memory alive.
struct Array {
  nb::object native;
  const Kind* kind = nullptr;
  nb::object capsule;
  nb::object stands_for;  ///< the destination that gets this copy's values

  TensorView view;   ///< valid if `is_plain`; integers of their size stand for elements that have no DType
  nb::object dtype;  ///< its name, such as "float64"
  std::int64_t itemsize = 0;
  Dims byte_strides;

  bool is_plain = true;          ///< whether `view` and `conjugated` tell its values
  bool has_odd_strides = false;  ///< whether only they keep it from that
  bool conjugated = false;
  bool writable = true;
  bool needs_grad = false;  ///< autograd, in either direction, expects to see what is done with it

  /// A new row-major array on its device, usable on `stream()`. The dtype defaults to its own.
  [[nodiscard]] Array empty(const Dims& shape, nb::handle of_dtype = nb::none()) const;

  /// What the caller gets for an array from `empty`.
  [[nodiscard]] nb::object result(const Array& made) const;

  /// Where its library now computes.
  [[nodiscard]] StreamView stream() const;

  /// Tells its library that its values have changed.
  void mark_written() const;
};

std::string text_of(nb::handle value);
std::string name_of_type(nb::handle value);
nb::tuple tuple_of(const Dims& dims);
nb::handle python_name(DType dtype);
Dims dims_of(nb::handle numbers);

/// For an array that is known to be aligned and no lazy view, such as a new one.
Array read_memory(const Name& name, nb::handle value);

/// Its memory, if its library tells of that at next to no cost. It never raises for an array.
std::optional<TensorView> peek(nb::handle array);

/// The array's memory as it is. Autograd is not asked.
Array read(const Name& name, nb::handle value);

/// Itself, or a copy in the rare case that it is not plain.
Array plain(const Name& name, Array array);

/// Takes the arguments of a call that PyTorch's tracers cannot record. `dtypes` is a tuple of names.
class Reader {
 public:
  /// Its memory as it is, for an operation that only moves bytes.
  Array raw(const Name& name, nb::handle value);

  /// The caller heeds `conjugated` and `needs_grad`.
  Array values(const Name& name, nb::handle value, nb::handle dtypes);

  /// For an operation without a gradient: an array whose memory holds its values.
  Array source(const Name& name, nb::handle value, nb::handle dtypes);

 private:
  bool has_asked_torch_ = false;
  bool may_have_tangents_ = false;
};

void require_dtype(const Name& name, const Array& array, nb::handle dtypes);

/// What the library writes to. The caller calls `mark_written` afterwards.
Array destination(const Name& name, Array array);

/// Both are of one kind and dtype, and on one device and stream.
void require_alike(const Name& name, const Array& array, std::string_view leader_name, const Array& leader,
                   bool any_dtype = false);

}  // namespace nearlight::binding
