// The operands and results of the batched algebra.
#pragma once

#include <nanobind/stl/array.h>
#include <nanobind/stl/complex.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "call.hpp"
#include "ops/linalg/methods.hpp"

namespace nearlight::binding {

using linalg::Op;
using Scalar = std::complex<double>;
using Views = std::vector<TensorView>;
using BlockFields = std::vector<std::array<std::int64_t, 5>>;
using Numbers = std::vector<std::int64_t>;

inline nb::handle matrix_dtypes() {
  static const nb::handle names = nb::make_tuple(python_name(DType::f32), python_name(DType::f64),
                                                 python_name(DType::c64), python_name(DType::c128))
                                      .release();
  return names;
}

/// An op has a bit for each of the two things that it may do.
inline Op op_on(const Array& array, int op = 0) {
  return static_cast<Op>(array.conjugated ? op ^ static_cast<int>(Op::conjugate) : op);
}

inline bool is_list(nb::handle value) {
  return nb::isinstance<nb::list>(value) || nb::isinstance<nb::tuple>(value);
}

/// An equal batch as one array, or a list's matrices.
struct Operand {
  bool is_list = false;
  std::vector<Array> arrays{};

  /// `take(name, value)` gives each array.
  template <class Take>
  Operand(Name name, nb::handle value, const Take& take) : is_list(binding::is_list(value)) {
    const nb::tuple values = is_list ? nb::tuple(value) : nb::make_tuple(value);
    arrays.reserve(values.size());
    for (const nb::handle each : values) {
      if (is_list) ++name.index;
      arrays.push_back(take(name, each));
    }
  }

  [[nodiscard]] const Array& leader() const { return arrays.front(); }
  [[nodiscard]] bool needs_grad() const { return std::ranges::any_of(arrays, &Array::needs_grad); }

  [[nodiscard]] Views views() const {
    Views all;
    all.reserve(arrays.size());
    for (const Array& array : arrays) all.push_back(array.view);
    return all;
  }
};

enum class Vectors : std::uint8_t { refused, allowed };

/// All or none of its arrays are conjugated views.
inline Operand take_matrices(Reader& reader, Name name, nb::handle value, const Array* leader = nullptr,
                             Vectors vectors = Vectors::refused) {
  std::optional<Array> first;
  Operand operand(name, value, [&](const Name& each, nb::handle matrices) {
    Array array = reader.values(each, matrices, matrix_dtypes());
    const bool in_list = each.index >= 0;
    const bool may_be_vector = vectors == Vectors::allowed;
    if (array.view.rank() < (may_be_vector ? 1U : 2U) || (in_list && array.view.rank() > 2)) {
      each.fail(PyExc_ValueError, std::string("must have shape ") + (in_list ? "[m, n]" : "[..., m, n]") +
                                      (may_be_vector ? " or [n]" : "") + ", but has " +
                                      to_string(array.view.shape));
    }
    if (leader != nullptr) {
      require_alike(each, array, in_list ? "a[0]" : "a", *leader);
    } else if (in_list) {
      leader = &first.emplace(array);
    }
    return array;
  });
  if (std::ranges::all_of(operand.arrays, &Array::conjugated)) return operand;
  for (Array& array : operand.arrays) {
    if (!array.conjugated || array.needs_grad) continue;
    array = read(name, array.native.attr("resolve_conj")());
  }
  return operand;
}

inline Array take_out(Reader& reader, const Name& name, nb::handle value, std::string_view leader_name,
                      const Array& leader) {
  Array array = reader.raw(name, value);
  require_alike(name, array, leader_name, leader);
  if (array.needs_grad) name.fail(PyExc_RuntimeError, "must not require grad, since it is written in place");
  return destination(name, std::move(array));
}

/// A new result for an equal batch, or one for each matrix of a list.
class NewResult {
 public:
  NewResult(const Operand& like, const std::vector<Dims>& shapes, DType dtype) : like_(like) {
    const Array& leader = like.leader();
    views_.reserve(shapes.size());
    // Another library may not take arrays from the middle of an allocation.
    is_shared_ = like.is_list && !leader.kind->is_foreign;
    if (!is_shared_) {
      const nb::handle name = dtype == leader.view.dtype ? nb::handle(Py_None) : python_name(dtype);
      for (const Dims& shape : shapes) views_.push_back(arrays_.emplace_back(leader.empty(shape, name)).view);
      return;
    }
    std::int64_t elements = 0;
    for (const Dims& shape : shapes) {
      std::int64_t size = shape.size() == 0 ? 1 : shape[0];
      if ((shape.size() > 1 && __builtin_mul_overflow(size, shape[1], &size)) ||
          __builtin_add_overflow(elements, size, &elements))
        throw std::bad_alloc();
    }
    auto* next =
        static_cast<std::byte*>(arrays_.emplace_back(leader.empty({elements}, python_name(dtype))).view.data);
    for (const Dims& shape : shapes) {
      const TensorView& view =
          views_.emplace_back(TensorView::row_major(next, dtype, leader.view.device, shape));
      next += static_cast<std::size_t>(view.elements()) * size_of(dtype);
    }
  }

  [[nodiscard]] const Views& views() const { return views_; }

  /// Call it after the launch, so that a GPU works while a list's arrays are made.
  [[nodiscard]] nb::object for_caller() const {
    const Array& leader = like_.leader();
    if (!like_.is_list) return leader.result(arrays_.front());
    nb::list all;
    if (!is_shared_) {
      for (const Array& array : arrays_) all.append(leader.result(array));
      return all;
    }
    std::int64_t offset = 0;
    for (const TensorView& view : views_) {
      all.append(nb::make_tuple(tuple_of(view.shape), tuple_of(view.strides), offset));
      offset += view.elements();
    }
    return call_python(leader.kind->python.attr("separate_parts"), arrays_.front().native, all);
  }

 private:
  const Operand& like_;
  bool is_shared_ = false;
  std::vector<Array> arrays_;
  Views views_;
};

inline std::vector<linalg::Block> blocks_of(const BlockFields& fields) {
  std::vector<linalg::Block> blocks;
  blocks.reserve(fields.size());
  for (const auto& [rows, columns, offset, row_stride, column_stride] : fields)
    blocks.push_back({rows, columns, offset, row_stride, column_stride});
  return blocks;
}

inline std::optional<TensorView> view_of(const std::optional<Array>& array) {
  return array ? std::optional(array->view) : std::nullopt;
}

void bind_linalg_steps(nb::module_& module);

}  // namespace nearlight::binding
