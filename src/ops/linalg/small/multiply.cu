// C = alpha · A B + beta · C for many small matrices.
//
// A warp owns a tile of C, and loads its operands from global memory straight into the fragments of a 16×8×4
// product. Each load covers whole 32-byte sectors of a row-major or a column-major float64 matrix, and L1
// serves the other warps of that matrix. So there is no shared memory and no barrier, and any strides will
// do. float64 uses the tensor cores. float32 passes the same fragments between lanes, which keeps every bit
// of them.

#include <algorithm>
#include <bit>

#include "core/host_device.hpp"
#include "cuda/ptx/address.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/double_matrix.cuh"
#include "ops/linalg/small/batch.cuh"
#include "ops/linalg/small/scalar.cuh"
#include "ops/linalg/small/small.hpp"

namespace nearlight::linalg::small {
namespace {

constexpr int kWarps = 4;
constexpr int kStepDepth = 4;
/// So few warps all run at once and in step, and would leave memory idle while they multiply.
constexpr int kMostPrefetchingWarps = 2048;

/// A warp's tile, how much of the depth it loads at a time, and the blocks that share a multiprocessor's
/// registers.
template <int Rows, int Columns, int Depth, int Blocks>
struct TileOf {
  static constexpr int kRows = Rows;
  static constexpr int kColumns = Columns;
  static constexpr int kDepth = Depth;
  static constexpr int kBlocks = Blocks;
};

template <class T>
struct Call {
  Batch<EqualProducts> batch;
  const T* a;
  const T* b;
  T* c;
  T alpha;
  T beta;
  bool conjugate_a;
  bool conjugate_b;
  bool reads_a_and_b;
  bool reads_c;
  bool prefetches;
  int row_bits;  // a matrix has 2^row_bits × 2^column_bits warps; those outside it leave at once
  int column_bits;
};

// g and q of double_matrix.cuh.
__device__ int quad() { return static_cast<int>(threadIdx.x % cuda::kWarpSize / 4); }
__device__ int quad_lane() { return static_cast<int>(threadIdx.x % 4); }

using ptx::multiply_add;

__device__ void multiply_add(float (&sum)[4], float a_upper, float a_lower, float b) {
#pragma unroll
  for (int k = 0; k < kStepDepth; ++k) {
    const float upper = __shfl_sync(0xffffffffU, a_upper, k, 4);
    const float lower = __shfl_sync(0xffffffffU, a_lower, k, 4);
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const float right = __shfl_sync(0xffffffffU, b, 8 * quad_lane() + 4 * j + k);
      sum[j] += upper * right;
      sum[2 + j] += lower * right;
    }
  }
}

/// A lane's part of 16×8 results.
template <class T>
struct Sums {
  Real<T> parts[kIsComplex<T> ? 2 : 1][4]{};

  __device__ void add(T upper, T lower, T b) {
    if constexpr (kIsComplex<T>) {
      multiply_add(parts[0], upper.re, lower.re, b.re);
      multiply_add(parts[1], upper.re, lower.re, b.im);
      multiply_add(parts[0], upper.im, lower.im, -b.im);
      multiply_add(parts[1], upper.im, lower.im, b.re);
    } else {
      multiply_add(parts[0], upper, lower, b);
    }
  }

  __device__ T operator[](int i) const { return number<T>(parts[0][i], parts[kIsComplex<T> ? 1 : 0][i]); }
};

/// A lane's lines of one operand (rows of A or columns of B), eight apart, and their next few steps.
template <class T, int Lines, int Steps>
struct Operand {
  const T* next[Lines];
  std::int64_t step_bytes;
  T held[Steps][Lines];

  // A line past the edge repeats the last one; its results are not stored.
  __device__ Operand(const T* first, int line, int lines, std::int64_t line_stride, std::int64_t depth_stride)
      : step_bytes(kStepDepth * depth_stride * std::int64_t{sizeof(T)}) {
#pragma unroll
    for (int i = 0; i < Lines; ++i) {
      next[i] = first + min(line + 8 * i, lines - 1) * line_stride + quad_lane() * depth_stride;
    }
  }

  __device__ void load(int step, bool inside) {
#pragma unroll
    for (int i = 0; i < Lines; ++i) {
      held[step][i] = inside ? load_constant(next[i]) : T{};
      ptx::advance(next[i], step_bytes);
    }
  }

 private:
  static __device__ T load_constant(const T* from) {
    if constexpr (kIsComplex<T>) {
      using Pair = std::conditional_t<sizeof(T) == sizeof(float2), float2, double2>;
      const Pair pair = __ldg(reinterpret_cast<const Pair*>(from));
      return {pair.x, pair.y};
    } else {
      return __ldg(from);
    }
  }
};

/// Asks L2 for 32 lines of an operand at eight depths from `k` on, with one address in every eight elements.
template <class T>
__device__ void prefetch(const T* first, int lines, std::int64_t line_stride, int k, int depth,
                         std::int64_t depth_stride) {
  const int line = depth_stride == 1 ? 4 * quad() + quad_lane() : 8 * quad_lane();
  k += depth_stride == 1 ? 0 : quad();
  if (line < lines && k < depth) ptx::prefetch_to_l2(first + line * line_stride + k * depth_stride);
}

template <class T, class Tile>
struct WarpProduct {
  static constexpr int kDown = Tile::kRows / 16;
  static constexpr int kAcross = Tile::kColumns / 8;
  static constexpr int kSteps = Tile::kDepth / kStepDepth;

  const Call<T>& call;
  Product product;
  int first_row;
  int first_column;
  Sums<T> sums[kDown][kAcross]{};

  __device__ void prefetch_operands() const {
#pragma unroll 1
    for (int k = 0; k < min(product.depth, kLargestExtent); k += 8) {
      prefetch(call.a + offset_of(product.a, first_row, 0), product.rows - first_row, product.a.row_stride, k,
               product.depth, product.a.column_stride);
      prefetch(call.b + offset_of(product.b, 0, first_column), product.columns - first_column,
               product.b.column_stride, k, product.depth, product.b.row_stride);
    }
  }

  __device__ void accumulate() {
    if (Tile::kRows == 32 && call.prefetches) prefetch_operands();
    const int g = quad();
    Operand<T, 2 * kDown, kSteps> a(call.a + product.a.offset, first_row + g, product.rows,
                                    product.a.row_stride, product.a.column_stride);
    // With B's columns interleaved, lane q ends up with columns q and q + 4, and stores cover whole sectors.
    Operand<T, kAcross, kSteps> b(call.b + product.b.offset, first_column + g / 2 + g % 2 * 4,
                                  product.columns, product.b.column_stride, product.b.row_stride);
#pragma unroll 1
    for (int left = product.depth; left > 0; left -= Tile::kDepth) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const bool inside = kStepDepth * step + quad_lane() < left;
        a.load(step, inside);
        b.load(step, inside);
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
#pragma unroll
        for (int i = 0; i < kDown; ++i) {
#pragma unroll
          for (int j = 0; j < kAcross; ++j) {
            sums[i][j].add(conjugate(a.held[step][2 * i], call.conjugate_a),
                           conjugate(a.held[step][2 * i + 1], call.conjugate_a),
                           conjugate(b.held[step][j], call.conjugate_b));
          }
        }
      }
    }
  }

  template <bool ReadsC>
  __device__ void store() const {
    const int row = first_row + quad();
    const int column = first_column + quad_lane();
#pragma unroll
    for (int i = 0; i < 2 * kDown; ++i) {
      T* to = call.c + offset_of(product.c, row + 8 * i, column);
#pragma unroll
      for (int j = 0; j < 2 * kAcross; ++j, to += 4 * product.c.column_stride) {
        if (row + 8 * i >= product.rows || column + 4 * j >= product.columns) continue;
        const T scaled = call.alpha * sums[i / 2][j / 2][i % 2 * 2 + j % 2];
        *to = ReadsC ? add_product(scaled, call.beta, *to) : scaled;
      }
    }
  }
};

template <class T, class Tile>
__global__ void __launch_bounds__(kWarps* cuda::kWarpSize, Tile::kBlocks)
    multiply_small(const __grid_constant__ Call<T> call) {
  call.batch.begin();
  // The shuffle tells the compiler that a warp's lanes agree, so that it keeps their addresses once.
  const std::int64_t warp =
      std::int64_t{blockIdx.x} * kWarps + __shfl_sync(0xffffffffU, cuda::warp_index(), 0);
  const std::int64_t index = warp >> (call.row_bits + call.column_bits);
  if (index < call.batch.equal.count) {
    const int tile = static_cast<int>(warp - (index << (call.row_bits + call.column_bits)));
    WarpProduct<T, Tile> part{call, call.batch[index], (tile >> call.column_bits) * Tile::kRows,
                              (tile & ((1 << call.column_bits) - 1)) * Tile::kColumns};
    if (part.first_row < part.product.rows && part.first_column < part.product.columns) {
      if (call.reads_a_and_b) part.accumulate();
      if (call.reads_c) {
        part.template store<true>();
      } else {
        part.template store<false>();
      }
    }
  }
  call.batch.end();
}

template <class T, class Tile>
void launch_tiles(const Batch<EqualProducts>& batch, int rows, int columns, const ProductOperands& operands,
                  StreamView stream) {
  const auto scalar = [](std::complex<double> z) {
    return number<T>(static_cast<Real<T>>(z.real()), static_cast<Real<T>>(z.imag()));
  };
  const auto bits_for = [](int tiles) {
    return std::countr_zero(std::bit_ceil(static_cast<unsigned>(tiles)));
  };
  const int row_bits = bits_for(ceil_div(rows, Tile::kRows));
  const int column_bits = bits_for(ceil_div(columns, Tile::kColumns));
  const std::int64_t warps = batch.equal.count << (row_bits + column_bits);
  const Call<T> call{.batch = batch,
                     .a = static_cast<const T*>(operands.a),
                     .b = static_cast<const T*>(operands.b),
                     .c = static_cast<T*>(operands.c),
                     .alpha = scalar(operands.alpha),
                     .beta = scalar(operands.beta),
                     .conjugate_a = operands.conjugate_a,
                     .conjugate_b = operands.conjugate_b,
                     .reads_a_and_b = operands.alpha != 0.0,
                     .reads_c = operands.beta != 0.0,
                     .prefetches = warps <= kMostPrefetchingWarps,
                     .row_bits = row_bits,
                     .column_bits = column_bits};
  cuda::launch<multiply_small<T, Tile>>(
      {"linalg::matmul", ceil_div(warps, kWarps), kWarps * cuda::kWarpSize, 0, stream, batch.start}, call);
}

void launch(const Batch<EqualProducts>& batch, int rows, int columns, const ProductOperands& operands,
            StreamView stream) {
  if (batch.equal.count == 0 || rows == 0 || columns == 0) return;
  with_scalar(operands.dtype, [&]<class T>(T) {
    const auto run = [&]<class Tile>(Tile) { launch_tiles<T, Tile>(batch, rows, columns, operands, stream); };
    const int extent = std::max(rows, columns);
    if (extent <= 8) return run(TileOf<16, 8, 8, 8>{});
    if constexpr (std::is_same_v<T, double>) {
      // Up to 32×32, all of a square product's loads are in flight at once.
      if (extent > 32) return run(TileOf<32, 32, 16, 3>{});
      if (extent > 16) return run(TileOf<16, 16, 32, 3>{});
    } else if constexpr (std::is_same_v<T, float>) {
      if (extent > 32) return run(TileOf<32, 32, 8, 5>{});
    }
    return run(TileOf<16, 16, 16, (kIsComplex<T> ? 4 : 6)>{});
  });
}

}  // namespace

void multiply(const EqualProducts& batch, const ProductOperands& operands, StreamView stream) {
  launch({.equal = batch}, batch.first.rows, batch.first.columns, operands, stream);
}

void multiply(std::span<const Group> groups, const Product* table_on_device, const ProductOperands& operands,
              StreamView stream) {
  for (std::size_t i = 0; i < groups.size(); ++i) {
    launch(Batch<EqualProducts>::of_group(groups, i, table_on_device), groups[i].rows, groups[i].columns,
           operands, stream);
  }
}

}  // namespace nearlight::linalg::small
