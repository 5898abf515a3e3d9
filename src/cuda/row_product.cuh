// One block's tile of D = A Bᵀ, where both operands are contiguous along the depth.
//
// The tile is 128 columns wide: four warps side by side, 32 columns each. A stage of shared memory holds 128
// bytes of every row of both operands, swizzled in 16-byte chunks. B's rows are shuffled on the way in, so
// that a lane ends with eight neighbouring columns and an epilogue moves whole vectors.
#pragma once

#include "cuda/operand.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/reduce.cuh"

namespace nearlight::cuda {

struct RowProductConfig {
  int warp_rows;
  int warps_down;
  int stages;
  int resident_blocks;
};

template <class T, RowProductConfig Config>
class RowProduct {
 public:
  static constexpr int kWarpsAcross = 4;
  static constexpr int kRows = Config.warp_rows * Config.warps_down;
  static constexpr int kColumns = 32 * kWarpsAcross;
  static constexpr int kThreads = kWarpSize * kWarpsAcross * Config.warps_down;
  static constexpr int kLaneRows = Config.warp_rows / 8;
  static constexpr int kRowBytes = 128;

  struct alignas(kRowBytes) SharedStorage {
    std::byte stages[Config.stages][kRows + kColumns][kRowBytes];
  };

  __device__ RowProduct(int first_row, int first_column)
      : first_row_(first_row), first_column_(first_column) {}

  /// This lane's i-th row within the tile, and within D.
  __device__ static int tile_row(int i) {
    return warp_index() / kWarpsAcross * Config.warp_rows + 8 * i + lane_index() / 4;
  }
  [[nodiscard]] __device__ int row(int i) const { return first_row_ + tile_row(i); }

  /// The first of this lane's eight columns.
  [[nodiscard]] __device__ int column() const {
    return first_column_ + warp_index() % kWarpsAcross * 32 + lane_index() % 4 * Octet::kSize;
  }

  /// Rows and columns beyond the matrices are zero, for finite operands.
  [[nodiscard]] __device__ Octet result(int i) const {
    Octet values;
#pragma unroll
    for (int j = 0; j < Octet::kSize; ++j) values[j] = sums_[i / 2][j / 2][i % 2 * 2 + j % 2];
    return values;
  }

  __device__ void multiply(const OperandMatrix& a, const OperandMatrix& b, SharedStorage& shared) {
    const std::uint32_t base = ptx::shared_address(&shared);
    const int steps = ceil_div(a.columns, kStageDepth);
    Feed feed = start_feed(a, b);
#pragma unroll
    for (int stage = 0; stage < Config.stages - 1; ++stage) {
      if (stage < steps) load_stage(feed, base + stage * kStageBytes);
      ptx::commit_copies();
    }
    int reading = 0;
    int writing = Config.stages - 1;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      ptx::wait_for_copies<Config.stages - 2>();
      __syncthreads();
      if (step + Config.stages - 1 < steps) load_stage(feed, base + writing * kStageBytes);
      ptx::commit_copies();
      multiply_stage(base + reading * kStageBytes);
      writing = reading;
      reading = reading + 1 == Config.stages ? 0 : reading + 1;
    }
  }

 private:
  static constexpr int kChunks = kRowBytes / 16;
  static constexpr int kPlaneChunks = kChunks / kPlanes<T>;
  static constexpr int kStageDepth = kPlaneChunks * 8;
  static constexpr int kStageBytes = (kRows + kColumns) * kRowBytes;
  static constexpr int kRowsPerPass = kThreads / kChunks;

  // Where this thread's next chunks come from.
  struct Feed {
    const std::uint16_t* a;
    const std::uint16_t* b;
    int pass_stride;
    int a_rows_left;
    int b_rows_left;
    int depth_left;
  };

  __device__ static int swizzled(int row, int chunk) { return row * kRowBytes + (chunk ^ (row & 7)) * 16; }

  // Column 8q + 2j + e of a warp becomes column 2q + e of its j-th matrix instruction.
  __device__ static int shuffled(int column) {
    return (column & ~30) | (column & 6) << 2 | (column & 24) >> 2;
  }

  [[nodiscard]] __device__ Feed start_feed(const OperandMatrix& a, const OperandMatrix& b) const {
    const int row = thread_index() / kChunks;
    const int plane = thread_index() % kChunks / kPlaneChunks;
    const int depth = thread_index() % kPlaneChunks * 8;
    return {.a = a.at(plane, first_row_ + row, depth),
            .b = b.at(plane, first_column_ + row, depth),
            .pass_stride = kRowsPerPass * a.columns,
            .a_rows_left = a.rows - first_row_ - row,
            .b_rows_left = b.rows - first_column_ - row,
            .depth_left = a.columns - depth};
  }

  __device__ static void load_stage(Feed& feed, std::uint32_t stage) {
    const int row = thread_index() / kChunks;
    const int chunk = thread_index() % kChunks;
#pragma unroll
    for (int pass = 0; pass < kRows / kRowsPerPass; ++pass) {
      ptx::copy_async_16(stage + swizzled(row, chunk) + pass * kRowsPerPass * kRowBytes,
                         feed.a + pass * feed.pass_stride,
                         feed.depth_left > 0 && pass * kRowsPerPass < feed.a_rows_left);
    }
#pragma unroll
    for (int pass = 0; pass < kColumns / kRowsPerPass; ++pass) {
      const int column = pass * kRowsPerPass;
      ptx::copy_async_16(
          stage + swizzled(shuffled(row + column % 32), chunk) + (kRows + column / 32 * 32) * kRowBytes,
          feed.b + pass * feed.pass_stride, feed.depth_left > 0 && column < feed.b_rows_left);
    }
    feed.a += kStageDepth;
    feed.b += kStageDepth;
    feed.depth_left -= kStageDepth;
  }

  // `start` is the swizzled address of the lane's first chunk; one XOR reaches the others, and costs no
  // register.
  __device__ static Fragment<T> load_fragment(std::uint32_t start, int rows_down, int chunk) {
    Fragment<T> fragment;
#pragma unroll
    for (int plane = 0; plane < kPlanes<T>; ++plane) {
      ptx::load_matrices(fragment.planes[plane],
                         (start ^ (plane * kPlaneChunks + chunk) * 16) + rows_down * kRowBytes);
    }
    return fragment;
  }

  __device__ void multiply_stage(std::uint32_t stage) {
    const int lane = lane_index();
    const std::uint32_t a_start =
        stage + swizzled(warp_index() / kWarpsAcross * Config.warp_rows + lane % 16, lane / 16);
    const std::uint32_t b_start =
        stage + swizzled(kRows + warp_index() % kWarpsAcross * 32 + lane % 8 + lane / 16 * 8, lane / 8 % 2);
#pragma unroll
    for (int chunk = 0; chunk < kPlaneChunks; chunk += 2) {
      const Fragment<T> b[2] = {load_fragment(b_start, 0, chunk), load_fragment(b_start, 16, chunk)};
#pragma unroll
      for (int m = 0; m < kLaneRows / 2; ++m) {
        const Fragment<T> a = load_fragment(a_start, 16 * m, chunk);
#pragma unroll
        for (int n = 0; n < 4; ++n) accumulate(sums_[m][n], a, b[n / 2], n % 2);
      }
    }
  }

  __device__ static void accumulate(float (&sum)[4], const Fragment<T>& a, const Fragment<T>& b, int half) {
    if constexpr (kIsFloat<T>) {
      // Tensor cores truncate as they add, which a long float sum cannot afford.
      float part[4] = {};
      multiply_add(part, a, b, half);
#pragma unroll
      for (int i = 0; i < 4; ++i) sum[i] += part[i];
    } else {
      multiply_add(sum, a, b, half);
    }
  }

  int first_row_;
  int first_column_;
  float sums_[kLaneRows / 2][4][4] = {};
};

}  // namespace nearlight::cuda
