// Tiles of 16-bit values in shared memory, as TMA writes them and wgmma reads them.
#pragma once

#include "cuda/element.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/ptx/warpgroup.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/reduce.cuh"
#include "cuda/sm90/tensor_map.hpp"

namespace nearlight::cuda::sm90 {

inline constexpr int kWarpgroup = 128;
inline constexpr int kWarpgroupWarps = kWarpgroup / kWarpSize;
inline constexpr int kWarpRows = 16;  // of a product
inline constexpr int kProductRows = kWarpgroupWarps * kWarpRows;
inline constexpr int kStepDepth = 16;
inline constexpr int kPanelColumns = kRowBytes / 2;
inline constexpr int kPanelSteps = kPanelColumns / kStepDepth;

/// The compiler can see that this one is the same in every lane.
__device__ inline int warpgroup_index() { return __shfl_sync(0xffffffffU, thread_index() / kWarpgroup, 0); }
__device__ inline int warp_in_group() { return warp_index() % kWarpgroupWarps; }

/// True in one thread of the warpgroup, all of which call it.
__device__ inline bool leads_group() {
  return __shfl_sync(0xffffffffU, warp_in_group(), 0) == 0 && ptx::is_elected();
}

/// The first of a thread's two rows of a product; the other is 8 further.
__device__ inline int product_row() { return warp_in_group() * kWarpRows + lane_index() / 4; }

/// A lane's part of an operand of 16 rows by one step.
using Step = std::uint32_t[4];

/// 64 columns. Piece i of 16 bytes of row r lies at place i ^ r % 8.
template <int Rows>
struct alignas(1024) Panel {
  static_assert(Rows % 8 == 0);
  std::byte bytes[Rows * kRowBytes];

  __device__ static int offset(int row, int piece) { return row * kRowBytes + (piece ^ (row & 7)) * 16; }

  [[nodiscard]] __device__ std::uint32_t address(int first_row = 0) const {
    return ptx::shared_address(bytes) + first_row * kRowBytes;
  }

  /// One step of an operand. If its depth runs down the rows, its other axis goes on in the panels that
  /// follow.
  template <ptx::Depth Way>
  [[nodiscard]] __device__ std::uint64_t operand(int step, int first_row = 0) const {
    constexpr int kStepBytes = kStepDepth * (Way == ptx::Depth::along_rows ? 2 : kRowBytes);
    return ptx::swizzled_operand(address(first_row), sizeof(Panel)) + step * kStepBytes / 16;
  }

  /// The same into registers, for the warp's rows of the product.
  template <ptx::Depth Way>
  __device__ void load(Step& to, int step, int first_row = 0) const {
    const int lane = lane_index();
    if constexpr (Way == ptx::Depth::along_rows) {
      ptx::load_matrices(
          to, address(first_row + warp_in_group() * kWarpRows) + offset(lane % 16, 2 * step + lane / 16));
    } else {
      ptx::load_matrices_transposed(
          to,
          address(step * kStepDepth) + offset(lane / 16 * 8 + lane % 8, 2 * warp_in_group() + lane / 8 % 2));
    }
  }

  /// A warp's operand goes to the first 16 rows.
  __device__ void store(const Step& from, int step) {
    ptx::store_matrices(address() + offset(lane_index() % 16, 2 * step + lane_index() / 16), from);
  }
};

/// Starts sums = a b over all steps of `a`, where b(step) gives the other operand.
template <class Half, ptx::Depth Way, int Sums, int Steps, class Operand>
__device__ void start_product(float (&sums)[Sums], const Step (&a)[Steps], const Operand& b) {
  ptx::begin_products();
#pragma unroll
  for (int step = 0; step < Steps; ++step) ptx::multiply<Half, Way>(sums, a[step], b(step), step > 0);
  ptx::commit_products();
}

/// Starts sums += a b, for an `a` that has just been computed.
template <class Half, ptx::Depth Way, int Sums>
__device__ void start_step(float (&sums)[Sums], const Step& a, std::uint64_t b) {
  ptx::begin_products();
  ptx::multiply<Half, Way>(sums, a, b, true);
  ptx::commit_products();
}

/// Rounds 16 columns of a product to an operand.
template <class Half>
__device__ void round_step(Step& to, const float* sums) {
#pragma unroll
  for (int i = 0; i < 4; ++i) to[i] = pack_pair<Half>(sums[2 * i], sums[2 * i + 1]);
}

/// A warp's 16 rows of a product, rounded and shared out so that eight lanes move 128 bytes of a row.
template <class Half, int Columns>
struct WarpRows {
  static constexpr int kPanels = ceil_div(Columns, kPanelColumns);
  static constexpr int kLaneRows = 4;

  PackedOctet<Half> octets[kPanels][kLaneRows];

  /// Among the warpgroup's rows.
  __device__ static int row(int i) { return warp_in_group() * kWarpRows + 4 * i + lane_index() / 8; }
  __device__ static int column(int panel) { return panel * kPanelColumns + lane_index() % 8 * Octet::kSize; }

  /// They pass through `staging`, which is the warp's own.
  __device__ static WarpRows of(const float (&sums)[Columns / 2], Panel<kWarpRows>& staging) {
    Step steps[Columns / kStepDepth];
#pragma unroll
    for (int step = 0; step < Columns / kStepDepth; ++step) round_step<Half>(steps[step], sums + 8 * step);
    WarpRows rows;
    const int lane = lane_index();
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      __syncwarp();
#pragma unroll
      for (int step = 0; step < kPanelSteps; ++step) {
        if (panel * kPanelColumns + step * kStepDepth >= Columns) continue;
        staging.store(steps[panel * kPanelSteps + step], step);
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i)
        rows.octets[panel][i] =
            PackedOctet<Half>::load(staging.bytes + staging.offset(4 * i + lane / 8, lane % 8), 0);
    }
    return rows;
  }
};

}  // namespace nearlight::cuda::sm90
