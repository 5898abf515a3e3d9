// The table of factorizations and solvers. The checks, equal batches, lists, plans, C and Python all read it.
#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <string_view>

#include "nearlight/linalg.hpp"

namespace nearlight::linalg {

/// A result's shape and dtype, for an m × n matrix.
enum class Role : std::uint8_t {
  left,    ///< m × its inner extent, of the matrix's dtype
  values,  ///< min(m, n), real
  right,   ///< its inner extent × n, of the matrix's dtype
};

enum class Inner : std::uint8_t { rank, rows, columns };  ///< min(m, n), m or n

struct FactorResult {
  std::string_view name{};
  Role role = Role::left;
  Inner inner = Inner::rank;

  [[nodiscard]] constexpr std::int64_t inner_extent(std::int64_t rows, std::int64_t columns) const {
    return inner == Inner::rank ? std::min(rows, columns) : inner == Inner::rows ? rows : columns;
  }
};

enum class Input : std::uint8_t {
  any,
  hermitian,  ///< square, and given by its lower triangle
  system,     ///< square, with a right-hand side b; the one result has b's shape, and no row here
};

struct MethodRow {
  Method method;
  std::string_view name;
  Input input;
  std::array<FactorResult, 3> listed{};  ///< in the order of the arguments; a role comes at most once

  [[nodiscard]] constexpr std::span<const FactorResult> results() const {
    return {listed.begin(), std::ranges::find(listed, std::string_view(), &FactorResult::name)};
  }

  /// Empty if the method has no such result.
  [[nodiscard]] constexpr std::string_view name_of(Role role) const {
    const auto found = std::ranges::find(results(), role, &FactorResult::role);
    return found == results().end() ? std::string_view() : found->name;
  }

  /// Whether an empty matrix has only empty results.
  [[nodiscard]] constexpr bool is_thin() const {
    return std::ranges::all_of(listed, [](const FactorResult& each) { return each.inner == Inner::rank; });
  }
};

// clang-format off
inline constexpr std::array kMethodTable{
    MethodRow{Method::qr, "qr", Input::any, {{{"q", Role::left}, {"r", Role::right}}}},
    MethodRow{Method::svd, "svd", Input::any, {{{"u", Role::left}, {"s", Role::values}, {"vh", Role::right}}}},
    MethodRow{Method::svdvals, "svdvals", Input::any, {{{"s", Role::values}}}},
    MethodRow{Method::cholesky, "cholesky", Input::hermitian, {{{"l", Role::left}}}},
    MethodRow{Method::eigh, "eigh", Input::hermitian, {{{"w", Role::values}, {"v", Role::left}}}},
    MethodRow{Method::eigvalsh, "eigvalsh", Input::hermitian, {{{"w", Role::values}}}},
    MethodRow{Method::polar, "polar", Input::any,
              {{{"u", Role::left, Inner::columns}, {"h", Role::right, Inner::columns}}}},
    MethodRow{Method::qr_complete, "qr_complete", Input::any,
              {{{"q", Role::left, Inner::rows}, {"r", Role::right, Inner::rows}}}},
    MethodRow{Method::svd_full, "svd_full", Input::any,
              {{{"u", Role::left, Inner::rows}, {"s", Role::values}, {"vh", Role::right, Inner::columns}}}},
    MethodRow{Method::solve, "solve", Input::system},
    MethodRow{Method::solve_triangular, "solve_triangular", Input::system},
};
// clang-format on

/// Throws InvalidArgument for a value that is no method.
const MethodRow& row_of(Method method);

/// They also throw it for a method of the other kind.
const MethodRow& factorization_row(Method method);
const MethodRow& solver_row(Method method);

/// For matrices of shape [..., m, n].
Dims result_shape(const FactorResult& result, Dims shape);
DType result_dtype(Role role, DType dtype);

/// Vectors as matrices: the same memory with an axis of extent 1 that has `later` axes after it.
TensorView with_unit_axis(const TensorView& view, std::size_t later);

}  // namespace nearlight::linalg
