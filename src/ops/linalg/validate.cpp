#include "ops/linalg/validate.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "core/overlap.hpp"

namespace nearlight::linalg {
namespace {

static_assert(static_cast<std::int32_t>(Status::ok) == kStatusOk &&
              static_cast<std::int32_t>(Status::not_finite) == kStatusNotFinite &&
              static_cast<std::int32_t>(Status::not_converged) == kStatusNotConverged &&
              static_cast<std::int32_t>(Status::not_positive_definite) == kStatusNotPositiveDefinite &&
              static_cast<std::int32_t>(Status::singular) == kStatusSingular);

struct Matrix {
  std::int32_t rows = 0;
  std::int32_t columns = 0;
  Placement placement{};
};

bool transposes(Op op) { return op == Op::transpose || op == Op::adjoint; }

Matrix matrix_of(const TensorView& view, Op op = Op::none) {
  std::size_t down = view.rank() - 2;
  std::size_t across = view.rank() - 1;
  if (transposes(op)) std::swap(down, across);
  // The stride of an axis that is never stepped along can be anything.
  const bool empty = view.shape[down] == 0 || view.shape[across] == 0;
  const auto stride = [&](std::size_t axis) {
    return empty || view.shape[axis] == 1 ? 1 : view.strides[axis];
  };
  return {static_cast<std::int32_t>(view.shape[down]),
          static_cast<std::int32_t>(view.shape[across]),
          {.row_stride = stride(down), .column_stride = stride(across)}};
}

Dims with_matrix(Dims shape, std::int64_t rows, std::int64_t columns) {
  shape[shape.size() - 2] = rows;
  shape[shape.size() - 1] = columns;
  return shape;
}

void check_broadcasts(const ArgumentChecker& check, std::string_view name, const Dims& shape,
                      std::string_view result, const Dims& to) {
  bool broadcasts = shape.size() <= to.size();
  for (std::size_t axis = 0; broadcasts && axis + 2 < shape.size(); ++axis) {
    broadcasts = shape[axis] == 1 || shape[axis] == to[axis + to.size() - shape.size()];
  }
  if (!broadcasts) {
    check.fail(name, fmt::format("must have batch axes that broadcast to those of {}, {}, but has shape {}",
                                 result, to_string(to), to_string(shape)));
  }
}

void check_square(const ArgumentChecker& check, const Matrix& a) {
  if (a.rows != a.columns) check.fail("a", fmt::format("must be square, but is {} × {}", a.rows, a.columns));
}

}  // namespace

const MethodRow& row_of(Method method) {
  for (const MethodRow& row : kMethodTable) {
    if (row.method == method) return row;
  }
  throw InvalidArgument(
      fmt::format("factorize: method must be a Method, but is {}", static_cast<int>(method)));
}

const MethodRow& factorization_row(Method method) {
  const MethodRow& row = row_of(method);
  if (row.input != Input::system) return row;
  throw InvalidArgument(fmt::format("factorize: method must be a factorization, but is {}", row.name));
}

const MethodRow& solver_row(Method method) {
  const MethodRow& row = row_of(method);
  if (row.input == Input::system) return row;
  throw InvalidArgument(fmt::format("solve: method must be a solver, but is {}", row.name));
}

Dims result_shape(const FactorResult& result, Dims shape) {
  const std::size_t down = shape.size() - 2;
  shape[result.role == Role::left ? down + 1 : down] = result.inner_extent(shape[down], shape[down + 1]);
  return result.role == Role::values ? Dims(std::span(shape.data(), down + 1)) : shape;
}

TensorView with_unit_axis(const TensorView& view, std::size_t later) {
  const auto with_one = [&](const Dims& dims) {
    std::vector<std::int64_t> values(dims.begin(), dims.end());
    values.insert(values.end() - static_cast<std::ptrdiff_t>(std::min(later, values.size())), 1);
    return Dims(values);
  };
  return {view.data, view.dtype, view.device, with_one(view.shape), with_one(view.strides)};
}

DType result_dtype(Role role, DType dtype) { return role == Role::values ? real_dtype(dtype) : dtype; }

void check_dtype(const ArgumentChecker& check, DType dtype, std::string_view name) {
  if (dtype != DType::f32 && dtype != DType::f64 && !is_complex(dtype)) {
    check.fail(name,
               fmt::format("must be float32, float64, complex64 or complex128, but is {}", name_of(dtype)));
  }
}

void check_array(const ArgumentChecker& check, std::string_view name, const TensorView& view, DType dtype,
                 const Dims& shape) {
  if (view.shape == shape && view.strides.size() == view.rank() && !byte_range(view)) {
    check.fail(name, fmt::format("reaches beyond any memory, with shape {} and strides {}",
                                 to_string(view.shape), to_string(view.strides)));
  }
  check.strided(name, view, dtype, shape);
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
  check_broadcasts(check, "a", a.shape, "c", c.shape);
  check_broadcasts(check, "b", b.shape, "c", c.shape);
  return {left.rows, right.columns, left.columns, left.placement, right.placement, result.placement};
}

std::optional<std::array<TensorView, 3>> vectors_as_matrices(const ArgumentChecker& check,
                                                             const TensorView& a, const TensorView& b,
                                                             const TensorView& c,
                                                             const MatmulOptions& options) {
  if (a.rank() != 1 && b.rank() != 1) return std::nullopt;
  std::array views{a, b, c};
  if (b.rank() == 1) {
    views[1] = with_unit_axis(b, transposes(options.op_b) ? 1 : 0);
    views[2] = with_unit_axis(c, 0);
  }
  if (a.rank() == 1) {
    views[0] = with_unit_axis(a, transposes(options.op_a) ? 0 : 1);
    views[2] = with_unit_axis(views[2], 1);
  }
  if (views[2].rank() < 2) check.rank("c", c, 1, "[..., n]");
  return views;
}

std::size_t checked_index(const ArgumentChecker& check, std::string_view name, std::int64_t index,
                          std::size_t count) {
  if (index < 0 || static_cast<std::size_t>(index) >= count)
    check.fail(name, fmt::format("must be at least 0 and below {}, but is {}", count, index));
  return static_cast<std::size_t>(index);
}

std::vector<Pairing> checked_pairings(const ArgumentChecker& check, std::optional<Indices> into,
                                      std::size_t products, std::size_t results) {
  check_length(check, into ? "into" : "c", into ? into->size() : results, products);
  std::vector<Pairing> pairings(products);
  std::vector<std::size_t> rounds(results);
  check_each(products, [&](std::size_t index) {
    const std::size_t result = into ? checked_index(check, "into", (*into)[index], results) : index;
    pairings[index] = {index, result, rounds[result]++};
  });
  for (std::size_t result = 0; result < results; ++result) {
    if (rounds[result] == 0) pairings.push_back({std::nullopt, result, 0});
  }
  return pairings;
}

Product checked_scaling(const ArgumentChecker& check, DType dtype, const TensorView& c) {
  check_matrices(check, "c", c, dtype);
  const Matrix result = matrix_of(c);
  return {result.rows, result.columns, 0, {0, 1, 1}, {0, 1, 1}, result.placement};
}

void check_scalar(const ArgumentChecker& check, std::string_view name, std::complex<double> value,
                  DType dtype) {
  if (!is_complex(dtype) && value.imag() != 0) {
    check.fail(
        name, fmt::format("must be real for {}, but is {}{:+}i", name_of(dtype), value.real(), value.imag()));
  }
}

ProductOperands checked_operands(const ArgumentChecker& check, DType dtype, const MatmulOptions& options) {
  check_scalar(check, "alpha", options.alpha, dtype);
  check_scalar(check, "beta", options.beta, dtype);
  return {.dtype = dtype,
          .conjugate_a = conjugates(options.op_a, dtype),
          .conjugate_b = conjugates(options.op_b, dtype),
          .alpha = options.alpha,
          .beta = options.beta};
}

Job checked_job(const ArgumentChecker& check, Method method, DType dtype) {
  check_dtype(check, dtype);
  return {method, dtype};
}

void check_result_count(const ArgumentChecker& check, std::string_view name, std::size_t given,
                        std::size_t wanted) {
  if (given != wanted) check.fail(name, fmt::format("must have {} entries, but has {}", wanted, given));
}

FactorViews checked_views(const ArgumentChecker& check, const MethodRow& row, const TensorView& a,
                          std::span<const TensorView> results) {
  check_result_count(check, "results", results.size(), row.results().size());
  FactorViews views{.a = &a};
  for (std::size_t index = 0; index < results.size(); ++index)
    views[row.results()[index].role] = &results[index];
  return views;
}

Factorization checked_factorization(const ArgumentChecker& check, Job job, FactorViews views, Op op) {
  const MethodRow& row = row_of(job.method);
  check_matrices(check, "a", *views.a, job.dtype);
  const Matrix a = matrix_of(*views.a, op);
  if (row.input == Input::hermitian) check_square(check, a);
  const Dims shape = with_matrix(views.a->shape, a.rows, a.columns);
  for (const FactorResult& result : row.results()) {
    if (const TensorView* view = views[result.role])
      check_array(check, result.name, *view, result_dtype(result.role, job.dtype),
                  result_shape(result, shape));
  }
  const std::int32_t rank = std::min(a.rows, a.columns);
  const TensorView* values = views.values;
  if (values != nullptr && rank > 1 && values->elements() > 0 && values->strides[values->rank() - 1] != 1) {
    check.fail(row.name_of(Role::values), fmt::format("must have a contiguous last axis, but has strides {}",
                                                      to_string(values->strides)));
  }
  Factorization matrix{.rows = a.rows, .columns = a.columns, .a = a.placement};
  if (views.left != nullptr) matrix.left = matrix_of(*views.left).placement;
  if (views.right != nullptr) matrix.right = matrix_of(*views.right).placement;
  return rank == 0 && row.is_thin() ? Factorization{} : matrix;
}

System checked_system(const ArgumentChecker& check, DType dtype, const TensorView& a, const TensorView& b,
                      const TensorView& x, const SolveOptions& options) {
  check_matrices(check, "a", a, dtype);
  check_matrices(check, "b", b, dtype);
  check_matrices(check, "x", x, dtype);
  const Matrix square = matrix_of(a, options.op_a);
  const Matrix given = matrix_of(b, options.op_b);
  check_square(check, square);
  if ((options.left ? given.rows : given.columns) != square.rows) {
    check.fail("b", fmt::format("must have as many {} as a, but a is {} × {} and b is {} × {}",
                                options.left ? "rows" : "columns", square.rows, square.columns, given.rows,
                                given.columns));
  }
  check.strided("x", x, dtype, with_matrix(x.shape, given.rows, given.columns));
  check_broadcasts(check, "a", a.shape, "x", x.shape);
  check_broadcasts(check, "b", b.shape, "x", x.shape);
  const auto placed = [&](const Matrix& matrix) {
    return options.left ? matrix.placement : transposed(matrix.placement);
  };
  return {square.rows,         options.left ? given.columns : given.rows, 0, placed(square), placed(given),
          placed(matrix_of(x))};
}

SystemOperands checked_operands(const ArgumentChecker& check, Job job, const SolveOptions& options) {
  if (job.method == Method::solve && (options.upper || options.unitriangular))
    check.fail(options.upper ? "upper" : "unitriangular", "must be false, since it is for solve_triangular");
  return {.conjugate_a = conjugates(options.op_a, job.dtype),
          .conjugate_b = conjugates(options.op_b, job.dtype),
          .upper = options.upper == options.left,
          .unitriangular = options.unitriangular};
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
