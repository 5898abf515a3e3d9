// Products of any element type on tensor cores. For float, (high + low)·(high + low) less low·low is three
// bfloat16 products and errs by about 4e-6, with float's full range.
#pragma once

#include "cuda/element.cuh"
#include "cuda/operand_matrix.hpp"
#include "cuda/ptx/matrix.cuh"

namespace nearlight::cuda {

template <class T>
inline constexpr int kPlanes = kIsFloat<T> ? 2 : 1;

template <class T>
using HalfOf = std::conditional_t<kIsFloat<T>, __nv_bfloat16, T>;

/// A lane's part of a 16×16 operand: one `a` of the matrix instruction, or two `b`s side by side.
template <class T>
struct Fragment {
  std::uint32_t planes[kPlanes<T>][4];

  __device__ void set_pair(int index, float first, float second) {
    planes[0][index] = pack_pair<HalfOf<T>>(first, second);
    if constexpr (kIsFloat<T>) {
      const float2 high = unpack_pair<HalfOf<T>>(planes[0][index]);
      planes[1][index] = pack_pair<HalfOf<T>>(first - high.x, second - high.y);
    }
  }
};

/// sum += a · (columns 8·half to 8·half + 7 of b), smallest terms first.
template <class T>
__device__ void multiply_add(float (&sum)[4], const Fragment<T>& a, const Fragment<T>& b, int half) {
  using Half = HalfOf<T>;
  if constexpr (kIsFloat<T>) {
    ptx::multiply_add<Half>(sum, a.planes[1], b.planes[0][2 * half], b.planes[0][2 * half + 1]);
    ptx::multiply_add<Half>(sum, a.planes[0], b.planes[1][2 * half], b.planes[1][2 * half + 1]);
  }
  ptx::multiply_add<Half>(sum, a.planes[0], b.planes[0][2 * half], b.planes[0][2 * half + 1]);
}

template <class T>
__device__ void store_operand(const OperandMatrix& matrix, int row, int column, const Octet& values) {
  Fragment<T> packed;
#pragma unroll
  for (int i = 0; i < 4; ++i) packed.set_pair(i, values[2 * i], values[2 * i + 1]);
#pragma unroll
  for (int plane = 0; plane < kPlanes<T>; ++plane) {
    const std::uint32_t (&bits)[4] = packed.planes[plane];
    *reinterpret_cast<uint4*>(matrix.at(plane, row, column)) = {bits[0], bits[1], bits[2], bits[3]};
  }
}

template <class T>
__device__ Octet load_operand(const OperandMatrix& matrix, int row, int column) {
  Octet values = load_octet(reinterpret_cast<const HalfOf<T>*>(matrix.at(0, row, column)));
  if constexpr (kIsFloat<T>) {
    const Octet low = load_octet(reinterpret_cast<const HalfOf<T>*>(matrix.at(1, row, column)));
#pragma unroll
    for (int i = 0; i < Octet::kSize; ++i) values[i] += low[i];
  }
  return values;
}

/// The same two for kernels that also serve the library's products.
template <class T>
__device__ void store_any_operand(const OperandMatrix& matrix, int row, int column, const Octet& values) {
  if (kIsFloat<T> && matrix.plain_floats) {
    store_octet(matrix.float_at(row, column), values);
  } else {
    store_operand<T>(matrix, row, column, values);
  }
}

template <class T>
__device__ Octet load_any_operand(const OperandMatrix& matrix, int row, int column) {
  return kIsFloat<T> && matrix.plain_floats ? load_octet(matrix.float_at(row, column))
                                            : load_operand<T>(matrix, row, column);
}

}  // namespace nearlight::cuda
