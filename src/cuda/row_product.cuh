// One block's tile of D = A Bᵀ, where both operands are contiguous along the depth.
//
// The tile is 128 columns wide, in four groups of 32. A stage of shared memory holds 128 bytes of every row
// of both operands, swizzled in 16-byte chunks. B's rows are shuffled on the way in, so that a lane ends with
// eight neighbouring columns of each of its groups and an epilogue moves whole vectors.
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
  // A is an ordinary matrix of T that passes through a prologue, in registers. A warp then takes all four
  // groups rather than one, so that it meets each value once.
  bool has_prologue = false;
};

/// The prologue that changes nothing. Another gets two neighbouring values of A, which of the lane's rows
/// they lie in, and the depth of the first.
struct Unchanged {
  __device__ float2 operator()(float2 pair, int /*row*/, int /*depth*/) const { return pair; }
};

template <class T, RowProductConfig Config>
class RowProduct {
 public:
  static constexpr int kWarpsAcross = Config.has_prologue ? 1 : 4;
  static constexpr int kLaneGroups = 4 / kWarpsAcross;
  static constexpr int kRows = Config.warp_rows * Config.warps_down;
  static constexpr int kColumns = 128;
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

  /// The first of this lane's eight columns in a group, within the tile and within D.
  __device__ static int tile_column(int group) {
    return (warp_index() % kWarpsAcross + group) * 32 + lane_index() % 4 * Octet::kSize;
  }
  [[nodiscard]] __device__ int column(int group = 0) const { return first_column_ + tile_column(group); }

  /// Rows and columns beyond the matrices are zero, for finite operands.
  [[nodiscard]] __device__ Octet result(int i, int group = 0) const {
    Octet values;
#pragma unroll
    for (int j = 0; j < Octet::kSize; ++j) values[j] = sums_[i / 2][4 * group + j / 2][i % 2 * 2 + j % 2];
    return values;
  }

  template <class Prologue = Unchanged>
  __device__ void multiply(const OperandMatrix& a, const OperandMatrix& b, SharedStorage& shared,
                           const Prologue& prologue = {}) {
    // Tiles with a prologue end with their sample, which may leave whole warps without a row.
    const bool has_rows = !Config.has_prologue || first_row_ + warp_index() * Config.warp_rows < a.rows;
    const std::uint32_t base = ptx::shared_address(&shared);
    const int steps = ceil_div(a.columns, kStageDepth);
    Feed feed = start_feed(a, b);
#pragma unroll
    for (int stage = 0; stage < Config.stages - 1; ++stage) {
      load_stage(feed, base + stage * kStageBytes, stage < steps);
    }
    int reading = 0;
    int writing = Config.stages - 1;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      ptx::wait_for_copies<Config.stages - 2>();
      __syncthreads();
      // The copies queue behind the first fragments, so that tensor cores have work while they are issued.
      if (has_rows)
        multiply_chunks<0, kPlaneChunks / 2>(base + reading * kStageBytes, step * kStageDepth, prologue);
      load_stage(feed, base + writing * kStageBytes, step + Config.stages - 1 < steps);
      if (has_rows)
        multiply_chunks<kPlaneChunks / 2, kPlaneChunks>(base + reading * kStageBytes, step * kStageDepth,
                                                        prologue);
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

  // Plain floats take as many bytes as two planes, but four to a chunk.
  static constexpr bool kPlainFloats = Config.has_prologue && kIsFloat<T>;
  static constexpr int kHalvesPerValue = kPlainFloats ? 2 : 1;

  // Where this thread's next chunks come from.
  struct Feed {
    const std::uint16_t* a;
    const std::uint16_t* b;
    int pass_stride;
    int a_rows_left;
    int b_rows_left;
    int a_depth_left;
    int b_depth_left;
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
    const int a_depth = kPlainFloats ? thread_index() % kChunks * 4 : depth;
    return {.a = kPlainFloats ? reinterpret_cast<std::uint16_t*>(a.float_at(first_row_ + row, a_depth))
                              : a.at(plane, first_row_ + row, depth),
            .b = b.at(plane, first_column_ + row, depth),
            .pass_stride = kRowsPerPass * a.columns,
            .a_rows_left = a.rows - first_row_ - row,
            .b_rows_left = b.rows - first_column_ - row,
            .a_depth_left = a.columns - a_depth,
            .b_depth_left = a.columns - depth};
  }

  __device__ static void load_stage(Feed& feed, std::uint32_t stage, bool wanted) {
    const int row = thread_index() / kChunks;
    const int chunk = thread_index() % kChunks;
#pragma unroll
    for (int pass = 0; pass < kRows / kRowsPerPass; ++pass) {
      ptx::copy_async_16(stage + swizzled(row, chunk) + pass * kRowsPerPass * kRowBytes,
                         feed.a + pass * kHalvesPerValue * feed.pass_stride,
                         feed.a_depth_left > 0 && pass * kRowsPerPass < feed.a_rows_left, wanted);
    }
#pragma unroll
    for (int pass = 0; pass < kColumns / kRowsPerPass; ++pass) {
      const int column = pass * kRowsPerPass;
      ptx::copy_async_16(
          stage + swizzled(shuffled(row + column % 32), chunk) + (kRows + column / 32 * 32) * kRowBytes,
          feed.b + pass * feed.pass_stride, feed.b_depth_left > 0 && column < feed.b_rows_left, wanted);
    }
    ptx::commit_copies();
    feed.a += kHalvesPerValue * kStageDepth;
    feed.b += kStageDepth;
    feed.a_depth_left -= kStageDepth;
    feed.b_depth_left -= kStageDepth;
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

  template <class Prologue>
  __device__ static Fragment<T> load_left(std::uint32_t stage, int m, int chunk, int stage_depth,
                                          const Prologue& prologue) {
    const int lane = lane_index();
    const int warp_row = warp_index() / kWarpsAcross * Config.warp_rows;
    Fragment<T> a;
    if constexpr (!kPlainFloats)
      a = load_fragment(stage + swizzled(warp_row + lane % 16, lane / 16), 16 * m, chunk);
    if constexpr (kPlainFloats || !std::is_same_v<Prologue, Unchanged>) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int depth = 8 * (chunk + i / 2) + lane % 4 * 2;
        float2 pair;
        if constexpr (kPlainFloats) {
          pair = ptx::load_shared_pair(stage + swizzled(warp_row + lane / 4, depth / 4) +
                                       (16 * m + i % 2 * 8) * kRowBytes + lane % 2 * 8);
        } else {
          pair = unpack_pair<T>(a.planes[0][i]);
        }
        pair = prologue(pair, 2 * m + i % 2, stage_depth + depth);
        a.set_pair(i, pair.x, pair.y);
      }
    }
    return a;
  }

  template <int First, int End, class Prologue>
  __device__ void multiply_chunks(std::uint32_t stage, int stage_depth, const Prologue& prologue) {
    const int lane = lane_index();
    const std::uint32_t b_start =
        stage + swizzled(kRows + warp_index() % kWarpsAcross * 32 + lane % 8 + lane / 16 * 8, lane / 8 % 2);
#pragma unroll
    for (int chunk = First; chunk < End; chunk += 2) {
      Fragment<T> a[kLaneRows / 2];
#pragma unroll
      for (int group = 0; group < kLaneGroups; ++group) {
        const Fragment<T> b[2] = {load_fragment(b_start, 32 * group, chunk),
                                  load_fragment(b_start, 32 * group + 16, chunk)};
#pragma unroll
        for (int m = 0; m < kLaneRows / 2; ++m) {
          if (group == 0) a[m] = load_left(stage, m, chunk, stage_depth, prologue);
#pragma unroll
          for (int n = 0; n < 4; ++n) accumulate(sums_[m][4 * group + n], a[m], b[n / 2], n % 2);
        }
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
  float sums_[kLaneRows / 2][4 * kLaneGroups][4] = {};
};

}  // namespace nearlight::cuda
