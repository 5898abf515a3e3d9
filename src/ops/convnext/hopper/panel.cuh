// Operands of Hopper's products in shared memory, and their way there from float32 in global memory.
#pragma once

#include "cuda/element.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/thread.cuh"
#include "cuda/ptx/warpgroup.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/reduce.cuh"
#include "ops/convnext/hopper/plan.hpp"

namespace nearlight::convnext::hopper {

using namespace nearlight::cuda;

__device__ inline int fresh_lane() { return ptx::fresh_thread_index() % kWarpSize; }
__device__ inline int fresh_warp() { return ptx::fresh_thread_index() / kWarpSize; }

inline constexpr int kWarpgroup = 128;
inline constexpr int kPanelRows = 128;
inline constexpr int kPanelColumns = 64;
inline constexpr int kRowBytes = 2 * kPanelColumns;
inline constexpr int kPlaneBytes = kPanelRows * kRowBytes;
inline constexpr int kStepDepth = 16;

/// A matrix as high and low parts in 16 bits. Piece i of 16 bytes of row r lies at place i ^ r % 8.
struct alignas(1024) Panel {
  std::byte planes[2][kPlaneBytes];

  [[nodiscard]] __device__ std::uint32_t address(int plane = 0) const {
    return ptx::shared_address(planes[plane]);
  }
  __device__ static int offset(int row, int piece) { return row * kRowBytes + (piece ^ row % 8) * 16; }
};

/// How a matrix is rounded: to `Half`, with a second plane for the rest or without.
template <class HalfType, int PlaneCount>
struct Form {
  using Half = HalfType;
  static constexpr int kPlanes = PlaneCount;

  struct Pair {
    std::uint32_t planes[2];
  };

  __device__ static Pair round(float first, float second) {
    const std::uint32_t high = pack_pair<Half>(first, second);
    const float2 kept = unpack_pair<Half>(high);
    return {{high, pack_pair<Half>(first - kept.x, second - kept.y)}};
  }
};

using Split = Form<__nv_bfloat16, 2>;

__device__ inline float largest_of(float4 v) {
  return fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w)));
}

/// A thread's share of a warpgroup's 64 rows of a panel: 8 rows of 4 columns.
struct Patch {
  float4 vectors[8];

  __device__ static int first_row() { return ptx::fresh_thread_index() % kWarpgroup / 16 * 8; }
  __device__ static int first_column() { return ptx::fresh_thread_index() % 16 * 4; }

  __device__ void load_rows(const float* first, int stride) {
#pragma unroll
    for (int i = 0; i < 8; ++i) vectors[i] = __ldg(reinterpret_cast<const float4*>(first + i * stride));
  }

  [[nodiscard]] __device__ float largest_magnitude() const {
    float peak = 0;
#pragma unroll
    for (const float4& v : vectors) peak = fmaxf(peak, largest_of(v));
    return peak;
  }

  __device__ void scale(float factor) {
#pragma unroll
    for (float4& v : vectors) v = {v.x * factor, v.y * factor, v.z * factor, v.w * factor};
  }

  template <class Rounding>
  __device__ void store(Panel& panel, int first_row) const {
    const int place = Panel::offset(first_row, first_column() / 8) + first_column() % 8 * 2;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float4 values = vectors[i];
      const auto left = Rounding::round(values.x, values.y);
      const auto right = Rounding::round(values.z, values.w);
#pragma unroll
      for (int plane = 0; plane < Rounding::kPlanes; ++plane) {
        *reinterpret_cast<uint2*>(panel.planes[plane] + (place ^ i * 16) + i * kRowBytes) = {
            left.planes[plane], right.planes[plane]};
      }
    }
  }
};

/// wl for the thread's columns, in both halves of c.
__device__ inline Octet load_norm_weight(const float* norm_weight) {
  Octet values;
#pragma unroll
  for (int i = 0; i < Octet::kSize; ++i)
    values[i] = __ldg(norm_weight + i / 4 * kPanelColumns + Patch::first_column() + i % 4);
  return values;
}

/// Turns a thread's part of a row of W1, in both halves of c, into V. It returns the row's mean.
__device__ inline float centre_row(float4& first, float4& second, const Octet& norm_weight) {
  float values[] = {first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w};
  float sum = 0;
#pragma unroll
  for (int i = 0; i < Octet::kSize; ++i) sum = fmaf(values[i], norm_weight[i], sum);
  const float mean = sum_over_lanes<1, kPanelColumns / 4>(sum) / kChannels;
#pragma unroll
  for (int i = 0; i < Octet::kSize; ++i) values[i] = fmaf(values[i], norm_weight[i], -mean);
  first = {values[0], values[1], values[2], values[3]};
  second = {values[4], values[5], values[6], values[7]};
  return mean;
}

/// Of 64 columns of floats that lie in two swizzled boxes of 32, the thread's values of 16 rows. They come in
/// the order of the sums of a product whose rows g and g + 8 are the columns 2g and 2g + 1.
__device__ inline Octet read_transposed(const std::byte* boxes, int box_bytes, int step) {
  constexpr int kBoxColumns = kRowBytes / sizeof(float);
  const int column = ptx::fresh_thread_index() % kWarpgroup / 4 * 2;
  const std::uint32_t box =
      ptx::shared_address(boxes) + column / kBoxColumns * box_bytes + column % 4 * sizeof(float);
  Octet values;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int offset = Panel::offset(fresh_lane() % 4 * 2 + i % 2, column % kBoxColumns / 4);
    const float2 pair = ptx::load_shared_pair(box + offset + (2 * step + i / 2) * 8 * kRowBytes);
    values[i / 2 * 4 + i % 2] = pair.x;
    values[i / 2 * 4 + i % 2 + 2] = pair.y;
  }
  return values;
}

/// Where the lane points when its warp moves 16 columns of its 16 rows.
template <int Warps>
__device__ int fragment_offset(int step) {
  return Panel::offset(fresh_warp() % Warps * 16 + fresh_lane() % 16, fresh_lane() / 16) ^ step * 32;
}

/// A warp's 16×64 part of a product's result, rounded to serve as an operand.
template <class Rounding>
struct Fragments {
  static constexpr int kSteps = kPanelColumns / kStepDepth;
  std::uint32_t planes[Rounding::kPlanes][kSteps][4];

  /// The factors are for the lane's two rows.
  __device__ explicit Fragments(const float (&values)[32], float2 factors = {1, 1}) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float factor = i % 2 == 0 ? factors.x : factors.y;
      const auto pair = Rounding::round(values[2 * i] * factor, values[2 * i + 1] * factor);
#pragma unroll
      for (int plane = 0; plane < Rounding::kPlanes; ++plane)
        planes[plane][i / 4][i % 4] = pair.planes[plane];
    }
  }

  /// Each of `Warps` warps writes its 16 rows of a plane.
  template <int Warps>
  __device__ void store(int plane, std::uint32_t to) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      ptx::store_matrices(to + fragment_offset<Warps>(step), planes[plane][step]);
  }
};

/// Calls visit(plane of a, plane of b) for each term but low·low, the small ones first.
template <int PlanesOfA, int PlanesOfB, class Visitor>
__device__ void for_each_term(const Visitor& visit) {
  if constexpr (PlanesOfA == 2) visit(1, 0);
  if constexpr (PlanesOfB == 2) visit(0, 1);
  visit(0, 0);
}

/// Starts sum = aᵀ b over `Rows` rows of panels from these addresses on, plus itself if `adds`.
template <class RoundingOfA, class RoundingOfB, int Rows>
__device__ void start_product(float (&sum)[32], std::uint32_t a, std::uint32_t b, bool adds) {
  const std::uint64_t first_a = ptx::swizzled_operand(a);
  const std::uint64_t first_b = ptx::swizzled_operand(b);
  ptx::begin_products();
  for_each_term<RoundingOfA::kPlanes, RoundingOfB::kPlanes>([&](int plane_a, int plane_b) {
#pragma unroll
    for (int row = 0; row < Rows; row += kStepDepth) {
      ptx::multiply<typename RoundingOfA::Half, ptx::Depth::down_rows, ptx::Depth::down_rows>(
          sum, first_a + (plane_a * kPlaneBytes + row * kRowBytes) / 16,
          first_b + (plane_b * kPlaneBytes + row * kRowBytes) / 16, adds);
      adds = true;
    }
  });
  ptx::commit_products();
}

/// Starts sum = a bᵀ, plus itself if `adds`. Both are rounded alike.
template <class Rounding>
__device__ void start_product(float (&sum)[64], const Fragments<Rounding>& a, const Panel& b, bool adds) {
  const std::uint64_t first_b = ptx::swizzled_operand(b.address());
  ptx::begin_products();
  for_each_term<Rounding::kPlanes, Rounding::kPlanes>([&](int plane_a, int plane_b) {
#pragma unroll
    for (int step = 0; step < Fragments<Rounding>::kSteps; ++step) {
      ptx::multiply<typename Rounding::Half, ptx::Depth::along_rows>(
          sum, a.planes[plane_a][step], first_b + (plane_b * kPlaneBytes + step * kStepDepth * 2) / 16, adds);
      adds = true;
    }
  });
  ptx::commit_products();
}

}  // namespace nearlight::convnext::hopper
