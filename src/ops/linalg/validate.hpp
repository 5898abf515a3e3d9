// The checks that equal batches, lists and plans share.
#pragma once

#include <initializer_list>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "core/argument_checker.hpp"
#include "nearlight/error.hpp"
#include "nearlight/linalg.hpp"
#include "ops/linalg/batch.hpp"
#include "ops/linalg/methods.hpp"

namespace nearlight::linalg {

void check_dtype(const ArgumentChecker& check, DType dtype, std::string_view name = "a");

/// The array has this dtype and shape, and lies within some memory on the checker's device.
void check_array(const ArgumentChecker& check, std::string_view name, const TensorView& view, DType dtype,
                 const Dims& shape);

/// The array is [..., m, n], of this dtype and on the checker's device.
void check_matrices(const ArgumentChecker& check, std::string_view name, const TensorView& view, DType dtype);

/// The array is dense and row-major, of any shape.
void check_contiguous(const ArgumentChecker& check, std::string_view name, const TensorView& view,
                      DType dtype);

/// Checks the arrays of a product, with batch axes that broadcast to c's. The offsets are 0.
Product checked_product(const ArgumentChecker& check, DType dtype, const TensorView& a, const TensorView& b,
                        const TensorView& c, Op op_a, Op op_b);

/// Where the batch has a vector, it and c get their missing axis. Nothing if a and b are matrices.
std::optional<std::array<TensorView, 3>> vectors_as_matrices(const ArgumentChecker& check,
                                                             const TensorView& a, const TensorView& b,
                                                             const TensorView& c,
                                                             const MatmulOptions& options);

/// A result and the product that goes into it, if any does. The products of one round have different results,
/// so a back end takes them as a batch; each round after the first adds to what is there.
struct Pairing {
  std::optional<std::size_t> product{};
  std::size_t result = 0;
  std::size_t round = 0;
};

/// The products in their order, and then the results that none of them names.
std::vector<Pairing> checked_pairings(const ArgumentChecker& check, std::optional<Indices> into,
                                      std::size_t products, std::size_t results);

/// The product without depth, which only scales c by beta. The offset is 0.
Product checked_scaling(const ArgumentChecker& check, DType dtype, const TensorView& c);

/// The index is below `count`.
std::size_t checked_index(const ArgumentChecker& check, std::string_view name, std::int64_t index,
                          std::size_t count);

/// The number is real, unless the dtype is complex.
void check_scalar(const ArgumentChecker& check, std::string_view name, std::complex<double> value,
                  DType dtype);

/// Checks alpha and beta. The pointers are null.
ProductOperands checked_operands(const ArgumentChecker& check, DType dtype, const MatmulOptions& options);

Job checked_job(const ArgumentChecker& check, Method method, DType dtype);

/// Something for each operand of a factorization. What the method lacks is null or empty.
template <class T>
struct ByRole {
  T a{};
  T left{};
  T values{};
  T right{};

  T& operator[](Role role) { return role == Role::left ? left : role == Role::values ? values : right; }
};

using FactorViews = ByRole<const TensorView*>;

/// The caller has given `wanted` results, or blocks for them.
void check_result_count(const ArgumentChecker& check, std::string_view name, std::size_t given,
                        std::size_t wanted);

FactorViews checked_views(const ArgumentChecker& check, const MethodRow& row, const TensorView& a,
                          std::span<const TensorView> results);

inline void* data_of(const TensorView* view) { return view == nullptr ? nullptr : view->data; }

/// Checks those of the arrays that are there. The offsets are 0, and a matrix without results becomes 0 × 0.
Factorization checked_factorization(const ArgumentChecker& check, Job job, FactorViews views, Op op);

/// Checks the arrays of a system, with batch axes that broadcast to x's. The offsets are 0.
System checked_system(const ArgumentChecker& check, DType dtype, const TensorView& a, const TensorView& b,
                      const TensorView& x, const SolveOptions& options);

/// The pointers are null.
SystemOperands checked_operands(const ArgumentChecker& check, Job job, const SolveOptions& options);

/// Null without a status.
std::int32_t* checked_status(const ArgumentChecker& check, const std::optional<TensorView>& status,
                             std::int64_t count);

/// Whether reading through `op` changes the signs of imaginary parts.
constexpr bool conjugates(Op op, DType dtype) {
  return is_complex(dtype) && (op == Op::conjugate || op == Op::adjoint);
}

/// An argument's arrays, which have passed the checks above.
struct Argument {
  std::string_view name;
  std::span<const TensorView> arrays;
};

/// No array, or one.
inline std::span<const TensorView> arrays_of(const TensorView* view) {
  return {view, view == nullptr ? 0U : 1U};
}
inline std::span<const TensorView> arrays_of(const std::optional<TensorView>& view) {
  return arrays_of(view ? &*view : nullptr);
}

/// No result overlaps itself, another result or an input.
void check_apart(const ArgumentChecker& check, std::initializer_list<Argument> inputs,
                 std::initializer_list<Argument> results);

void check_length(const ArgumentChecker& check, std::string_view name, std::size_t length,
                  std::size_t length_of_a);

[[noreturn]] void rethrow_at_index(const InvalidArgument& error, std::size_t index);

/// Calls `check_one` with each index, and adds the index to its complaint.
template <class Function>
void check_each(std::size_t count, const Function& check_one) {
  for (std::size_t index = 0; index < count; ++index) {
    try {
      check_one(index);
    } catch (const InvalidArgument& error) {
      rethrow_at_index(error, index);
    }
  }
}

}  // namespace nearlight::linalg
