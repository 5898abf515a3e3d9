#include "ops/convnext/cpu/panels.hpp"

#ifdef __x86_64__

#include "core/host_device.hpp"
#include "ops/convnext/cpu/simd.hpp"

namespace nearlight::convnext::cpu {
namespace {
namespace panels {

using Eight [[gnu::vector_size(32)]] = float;
using Sixteen [[gnu::vector_size(64)]] = float;

template <int Lanes>
struct VectorOf {
  using Type = Eight;
};
template <>
struct VectorOf<16> {
  using Type = Sixteen;
};

// The floats may start anywhere. GCC would split a memcpy of 32 bytes in two.
template <class Vector>
struct [[gnu::packed, gnu::may_alias]] Unaligned {
  Vector value;
};

template <class Vector>
NEARLIGHT_INLINE void load(Vector& to, const float* from) {
  to = reinterpret_cast<const Unaligned<Vector>*>(from)->value;
}

template <class Vector>
NEARLIGHT_INLINE void store(float* to, const Vector& from) {
  reinterpret_cast<Unaligned<Vector>*>(to)->value = from;
}

constexpr int kRows = 6;  // of sums that stay in registers
constexpr int kDeepest = 256;
constexpr int kWidest = 64;
constexpr int kLineFloats = 16;

#if defined(__clang__) || __GNUC__ >= 12
#define NEARLIGHT_PICK(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
using Places [[gnu::vector_size(32)]] = int;
#define NEARLIGHT_PICK(a, b, ...) __builtin_shuffle(a, b, Places{__VA_ARGS__})
#endif

NEARLIGHT_INLINE void transpose_eight(const float* from, std::int64_t from_stride, float* to, int to_stride) {
  Eight rows[8];
  Eight pairs[8];
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) load(rows[i], from + i * from_stride);
#pragma GCC unroll 4
  for (int i = 0; i < 8; i += 2) {
    pairs[i] = NEARLIGHT_PICK(rows[i], rows[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
    pairs[i + 1] = NEARLIGHT_PICK(rows[i], rows[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
  }
#pragma GCC unroll 4
  for (int i = 0; i < 8; i += 2) {
    const int first = i / 4 * 4 + i % 4 / 2;
    rows[i] = NEARLIGHT_PICK(pairs[first], pairs[first + 2], 0, 1, 8, 9, 4, 5, 12, 13);
    rows[i + 1] = NEARLIGHT_PICK(pairs[first], pairs[first + 2], 2, 3, 10, 11, 6, 7, 14, 15);
  }
#pragma GCC unroll 4
  for (std::int64_t i = 0; i < 4; ++i) {
    store<Eight>(to + i * to_stride, NEARLIGHT_PICK(rows[i], rows[i + 4], 0, 1, 2, 3, 8, 9, 10, 11));
    store<Eight>(to + (i + 4) * to_stride, NEARLIGHT_PICK(rows[i], rows[i + 4], 4, 5, 6, 7, 12, 13, 14, 15));
  }
}

#undef NEARLIGHT_PICK

// Asks for the right operand's next panel, a few lines between one block of sums and the next.
class Lookahead {
 public:
  Lookahead(const PanelProduct& product, Range depths, Range columns)
      : rest_(product.transposes_right ? part_of(product.right.data, product.right.stride, columns, depths)
                                       : part_of(product.right.data, product.right.stride, depths, columns)),
        rows_per_step_(ceil_div(rest_.rows, ceil_div(product.result.rows, kRows))) {}

  NEARLIGHT_INLINE void step() {
    for (const std::int64_t end = std::min(row_ + rows_per_step_, rest_.rows); row_ < end; ++row_) {
      for (std::int64_t column = 0; column < rest_.columns; column += kLineFloats)
        __builtin_prefetch(rest_.row(row_) + column, 0, 2);
    }
  }

 private:
  Matrix<const float> rest_;
  std::int64_t rows_per_step_;
  std::int64_t row_ = 0;
};

// The part of a product that has `depths`, and `Vectors` vectors of columns from `column` on.
template <int Lanes, int Vectors>
struct Panel {
  using Vector = VectorOf<Lanes>::Type;
  static constexpr int kWidth = Lanes * Vectors;

  const PanelProduct& product;
  Range depths;
  std::int64_t column;
  float* values;  // [depths, kWidth]

  NEARLIGHT_INLINE void copy() const {
    const Matrix<const float>& right = product.right;
    if (!product.transposes_right) {
      for (std::int64_t d = 0; d < depths.size(); ++d) {
#pragma GCC unroll 4
        for (int c = 0; c < kWidth; c += Lanes) {
          Vector part;
          load(part, right.row(depths.begin + d) + column + c);
          store(values + d * kWidth + c, part);
        }
      }
      return;
    }
    for (int c = 0; c < kWidth; c += 8) {
      for (std::int64_t d = 0; d < depths.size(); d += 8)
        transpose_eight(right.row(column + c) + depths.begin + d, right.stride, values + d * kWidth + c,
                        kWidth);
    }
  }

  // Up to `Rows` rows from `row` on.
  template <int Rows>
  NEARLIGHT_INLINE void multiply(std::int64_t row) const {
    if constexpr (Rows > 1) {
      if (product.result.rows - row < Rows) return multiply<Rows - 1>(row);
    }
    const Matrix<float> result = product.result;
    const std::int64_t row_step = product.transposes_left ? 1 : product.left.stride;
    const std::int64_t depth_step = product.transposes_left ? product.left.stride : 1;
    const float* left = product.left.data + row * row_step + depths.begin * depth_step;
    Vector sums[Rows][Vectors];
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        sums[r][v] = Vector{};
        __builtin_prefetch(result.row(row + r) + column + v * Lanes, 1, 2);
      }
    }
    const float* right = values;
#pragma GCC unroll 1  // or GCC runs out of registers
    for (std::int64_t d = depths.size(); d > 0; --d, left += depth_step, right += kWidth) {
      Vector line[Vectors];
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) load(line[v], right + v * Lanes);
#pragma GCC unroll 6
      for (int r = 0; r < Rows; ++r) {
        const float factor = left[r * row_step];
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) sums[r][v] += factor * line[v];
      }
    }
    const Matrix<const float> start = depths.begin == 0 ? product.start : result;
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        Vector first{};
        if (start.data != nullptr) load(first, start.row(row + r) + column + v * Lanes);
        store<Vector>(result.row(row + r) + column + v * Lanes, first + sums[r][v]);
      }
    }
  }
};

// Takes panels of this width from `column` on while they fit, and returns the first column that is left.
template <int Lanes, int Vectors>
NEARLIGHT_INLINE std::int64_t take_panels(const PanelProduct& product, Range depths, Range next_depths,
                                          std::int64_t column, float* values) {
  constexpr int kWidth = Lanes * Vectors;
  const std::int64_t columns = product.result.columns;
  for (; column + kWidth <= columns; column += kWidth) {
    const Panel<Lanes, Vectors> panel{product, depths, column, values};
    const std::int64_t next = (column + kWidth) % columns;
    Lookahead lookahead(product, next == 0 ? next_depths : depths, {next, std::min(next + kWidth, columns)});
    panel.copy();
    for (std::int64_t row = 0; row < product.result.rows; row += kRows) {
      lookahead.step();
      panel.template multiply<kRows>(row);
    }
  }
  return column;
}

template <bool HasSixteen>
NEARLIGHT_INLINE void run(const PanelProduct& product) {
  alignas(64) float values[kDeepest * kWidest];
  const Range all{0, product.transposes_right ? product.right.columns : product.right.rows};
  const std::int64_t step = round_up(ceil_div(all.size(), ceil_div(all.size(), kDeepest)), 8);
  for (std::int64_t block = 0; block * step < all.end; ++block) {
    const Range depths = all.block(block, step);
    const Range next{depths.end, std::min(depths.end + step, all.end)};
    std::int64_t column = 0;
    if constexpr (HasSixteen) {
      column = take_panels<16, 4>(product, depths, next, column, values);
      column = take_panels<16, 2>(product, depths, next, column, values);
    }
    column = take_panels<8, 2>(product, depths, next, column, values);
    take_panels<8, 1>(product, depths, next, column, values);
  }
}

[[gnu::target("avx512f,avx2,fma")]] void run_with_avx512(const PanelProduct& product) { run<true>(product); }
[[gnu::target("avx2,fma")]] void run_with_avx2(const PanelProduct& product) { run<false>(product); }

}  // namespace panels
}  // namespace

bool multiply_by_panels(const PanelProduct& product) {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return false;
  if (product.result.rows == 0) return true;
  if (__builtin_cpu_supports("avx512f")) {
    panels::run_with_avx512(product);
  } else {
    panels::run_with_avx2(product);
  }
  return true;
}

}  // namespace nearlight::convnext::cpu

#else

bool nearlight::convnext::cpu::multiply_by_panels(const PanelProduct& /*product*/) { return false; }

#endif
