#include "ops/linalg/validate.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "core/overlap.hpp"

namespace nearlight::linalg {
namespace {

static_assert(static_cast<std::int32_t>(Status::ok) == kStatusOk &&
              static_cast<std::int32_t>(Status::not_finite) == kStatusNotFinite &&
              static_cast<std::int32_t>(Status::not_converged) == kStatusNotConverged);

struct Matrix {
  std::int32_t rows = 0;
  std::int32_t columns = 0;
  Placement placement{};
};

Matrix matrix_of(const TensorView& view, Op op = Op::none) {
  std::size_t down = view.rank() - 2;
  std::size_t across = view.rank() - 1;
  if (op == Op::transpose || op == Op::adjoint) std::swap(down, across);
  // The stride of an axis that is never stepped along can be anything.
  const bool empty = view.shape[down] == 0 || view.shape[across] == 0;
  const auto stride = [&](std::size_t axis) {
    return empty || view.shape[axis] == 1 ? 1 : view.strides[axis];
  };
  return {static_cast<std::int32_t>(view.shape[down]),
          static_cast<std::int32_t>(view.shape[across]),
          {.row_stride = stride(down), .column_stride = stride(across)}};
}

void check_array(const ArgumentChecker& check, std::string_view name, const TensorView& view, DType dtype,
                 const Dims& shape) {
  if (view.shape == shape && view.strides.size() == view.rank() && !byte_range(view)) {
    check.fail(name, fmt::format("reaches beyond any memory, with shape {} and strides {}",
                                 to_string(view.shape), to_string(view.strides)));
  }
  check.strided(name, view, dtype, shape);
}

Dims with_matrix(Dims shape, std::int64_t rows, std::int64_t columns) {
  shape[shape.size() - 2] = rows;
  shape[shape.size() - 1] = columns;
  return shape;
}

void check_broadcasts(const ArgumentChecker& check, std::string_view name, const Dims& shape,
                      const Dims& to) {
  bool broadcasts = shape.size() <= to.size();
  for (std::size_t axis = 0; broadcasts && axis + 2 < shape.size(); ++axis) {
    broadcasts = shape[axis] == 1 || shape[axis] == to[axis + to.size() - shape.size()];
  }
  if (!broadcasts) {
    check.fail(name, fmt::format("must have batch axes that broadcast to those of c, {}, but has shape {}",
                                 to_string(to), to_string(shape)));
  }
}

struct Stretch {
  ByteRange range;
  const Argument* argument;
  const TensorView* view;
  bool is_result;

  [[nodiscard]] std::string name() const {
    if (argument->arrays.size() == 1) return std::string(argument->name);
    return fmt::format("{}[{}]", argument->name, view - argument->arrays.data());
  }
};

std::vector<Stretch> stretches_by_address(std::initializer_list<Argument> inputs,
                                          std::initializer_list<Argument> results) {
  std::vector<Stretch> stretches;
  stretches.reserve(inputs.size() + results.size());
  for (const bool is_result : {false, true}) {
    for (const Argument& argument : is_result ? results : inputs) {
      for (const TensorView& view : argument.arrays) {
        const ByteRange range = *byte_range(view);
        if (!range.empty()) stretches.push_back({range, &argument, &view, is_result});
      }
    }
  }
  std::ranges::sort(stretches, {}, [](const Stretch& stretch) { return stretch.range.begin; });
  return stretches;
}

}  // namespace

void check_dtype(const ArgumentChecker& check, DType dtype) {
  if (dtype != DType::f32 && dtype != DType::f64 && !is_complex(dtype)) {
    check.fail("a",
               fmt::format("must be float32, float64, complex64 or complex128, but is {}", name_of(dtype)));
  }
}

void check_matrices(const ArgumentChecker& check, std::string_view name, const TensorView& view,
                    DType dtype) {
  check.rank(name, view, std::max<std::size_t>(view.rank(), 2), "[..., m, n]");
  if (std::max(view.shape[view.rank() - 2], view.shape[view.rank() - 1]) > std::numeric_limits<int>::max()) {
    check.fail(name,
               fmt::format("must have under 2^31 rows and columns, but has shape {}", to_string(view.shape)));
  }
  check_array(check, name, view, dtype, view.shape);
}

void check_contiguous(const ArgumentChecker& check, std::string_view name, const TensorView& view,
                      DType dtype) {
  check.rank(name, view, view.rank(), "[...]");
  check_array(check, name, view, dtype, view.shape);
  if (!view.is_row_major()) check.row_major(name, view, dtype, view.shape);
}

Product checked_product(const ArgumentChecker& check, DType dtype, const TensorView& a, const TensorView& b,
                        const TensorView& c, Op op_a, Op op_b) {
  check_matrices(check, "a", a, dtype);
  check_matrices(check, "b", b, dtype);
  check_matrices(check, "c", c, dtype);
  const Matrix left = matrix_of(a, op_a);
  const Matrix right = matrix_of(b, op_b);
  const Matrix result = matrix_of(c);
  if (left.columns != right.rows) {
    check.fail("b", fmt::format("must have as many rows as a has columns, but a is {} × {} and b is {} × {}",
                                left.rows, left.columns, right.rows, right.columns));
  }
  if (result.rows != left.rows || result.columns != right.columns) {
    check.strided("c", c, dtype, with_matrix(c.shape, left.rows, right.columns));
  }
  check_broadcasts(check, "a", a.shape, c.shape);
  check_broadcasts(check, "b", b.shape, c.shape);
  return {left.rows, right.columns, left.columns, left.placement, right.placement, result.placement};
}

ProductOperands checked_operands(const ArgumentChecker& check, DType dtype, const MatmulOptions& options) {
  for (const auto& [name, value] : {std::pair("alpha", options.alpha), std::pair("beta", options.beta)}) {
    if (!is_complex(dtype) && value.imag() != 0) {
      check.fail(name, fmt::format("must be real for {}, but is {}{:+}i", name_of(dtype), value.real(),
                                   value.imag()));
    }
  }
  return {.dtype = dtype,
          .conjugate_a = conjugates(options.op_a, dtype),
          .conjugate_b = conjugates(options.op_b, dtype),
          .alpha = options.alpha,
          .beta = options.beta};
}

Factorization checked_factorization(const ArgumentChecker& check, Job job, const FactorViews& views, Op op) {
  const Names names = names_of(job.method);
  const Dims& shape = views.a->shape;
  check_matrices(check, "a", *views.a, job.dtype);
  const Matrix a = matrix_of(*views.a, op);
  const std::int32_t rank = std::min(a.rows, a.columns);
  Factorization matrix{.rows = a.rows, .columns = a.columns, .a = a.placement};
  if (views.left != nullptr) {
    check_array(check, names.left, *views.left, job.dtype, with_matrix(shape, a.rows, rank));
    matrix.left = matrix_of(*views.left).placement;
  }
  if (views.right != nullptr) {
    check_array(check, names.right, *views.right, job.dtype, with_matrix(shape, rank, a.columns));
    matrix.right = matrix_of(*views.right).placement;
  }
  if (views.values != nullptr) {
    const std::size_t last = shape.size() - 2;
    Dims values_shape(std::span(shape.data(), last + 1));
    values_shape[last] = rank;
    check_array(check, "s", *views.values, real_dtype(job.dtype), values_shape);
    if (rank > 1 && views.values->elements() > 0 && views.values->strides[last] != 1) {
      check.fail("s", fmt::format("must have a contiguous last axis, but has strides {}",
                                  to_string(views.values->strides)));
    }
  }
  return rank == 0 ? Factorization{} : matrix;
}

std::int32_t* checked_status(const ArgumentChecker& check, const std::optional<TensorView>& status,
                             std::int64_t count) {
  if (!status) return nullptr;
  check_contiguous(check, "status", *status, DType::i32);
  if (status->elements() != count) {
    check.fail("status", fmt::format("must have {} elements, one for each matrix, but has shape {}", count,
                                     to_string(status->shape)));
  }
  return static_cast<std::int32_t*>(status->data);
}

void check_apart(const ArgumentChecker& check, std::initializer_list<Argument> inputs,
                 std::initializer_list<Argument> results) {
  const std::vector<Stretch> stretches = stretches_by_address(inputs, results);
  const auto begins_before = [](const Stretch& stretch, std::int64_t end) {
    return stretch.range.begin < end;
  };
  const auto next_result = [&](auto from) {
    return std::ranges::find_if(from, stretches.end(), &Stretch::is_result);
  };
  auto result_ahead = next_result(stretches.begin());
  for (auto first = stretches.begin(); first != stretches.end(); ++first) {
    if (first->is_result) {
      result_ahead = next_result(first + 1);
      if (overlaps_itself(*first->view)) {
        check.fail(first->name(),
                   fmt::format("must not overlap itself, but has shape {} and strides {}",
                               to_string(first->view->shape), to_string(first->view->strides)));
      }
    }
    // Inputs may overlap each other, and a batch may name the same one many times.
    for (auto second = first->is_result ? first + 1 : result_ahead;
         second != stretches.end() && begins_before(*second, first->range.end); ++second) {
      if (!(first->is_result || second->is_result) || !overlap(*first->view, *second->view)) continue;
      const auto [result, other] = second->is_result ? std::pair(second, first) : std::pair(first, second);
      check.fail(result->name(), fmt::format("must not overlap {}", other->name()));
    }
  }
}

void check_length(const ArgumentChecker& check, std::string_view name, std::size_t length,
                  std::size_t length_of_a) {
  if (length != length_of_a) {
    check.fail(name, fmt::format("must have {} entries like a, but has {}", length_of_a, length));
  }
}

void rethrow_at_index(const InvalidArgument& error, std::size_t index) {
  throw InvalidArgument(fmt::format("{} (at index {})", error.what(), index));
}

}  // namespace nearlight::linalg
