// The column skeleton, for gradients that also sum over all rows. The blocks take the rows of two tensors in
// turn, and each thread adds up its own columns in registers. A second kernel adds the blocks' sums in a
// fixed order.
#pragma once

#include "kit/gpu/map.cuh"
#include "kit/gpu/place.cuh"
#include "kit/gpu/team.cuh"

namespace nearlight::kit {

namespace detail {

inline constexpr int kColumnStages = 3;
inline constexpr int kMostColumnThreads = 1024;

template <int Width, int Sums, typename Body, typename OfRow>
__global__ void __launch_bounds__(kMostColumnThreads)
    columns_kernel(Array<Bfloat16, 2> a, Array<Bfloat16, 2> b, float* partials, Body body, OfRow of_row) {
  const int threads = static_cast<int>(blockDim.x);
  const Place<Width> at{static_cast<int>(threadIdx.x) * Width, 0, static_cast<int>(a.shape[1])};
  const auto count = static_cast<int>(ceil_div(a.shape[0] - blockIdx.x, gridDim.x));
  const auto row_of = [](int turn) { return static_cast<int>((turn * gridDim.x) + blockIdx.x); };
  const auto slots_of = [&](int turn) {
    return reinterpret_cast<Stored<Bfloat16, Width>*>(ptx::dynamic_shared()) +
           (turn % kColumnStages * 2 * threads) + threadIdx.x;
  };
  Team team(threads);
  Pack<Floats<Width>, Sums> sums{};
  decltype(of_row(0)) upcoming{};
  if (count > 0) upcoming = of_row(row_of(0));
#pragma unroll 1
  for (int next = 0; next < count + kColumnStages - 1; ++next) {
    if (next < count) {
      at.copy(slots_of(next), a.data + (row_of(next) * a.shape[1]));
      at.copy(slots_of(next) + threads, b.data + (row_of(next) * a.shape[1]));
    }
    ptx::end_group_of_copies();
    const int turn = next - (kColumnStages - 1);
    if (turn < 0) continue;
    const auto given = upcoming;
    upcoming = of_row(row_of(min(turn + 1, count - 1)));
    ptx::wait_for_groups<kColumnStages - 1>();
    const auto* const slots = reinterpret_cast<const Bfloat16*>(slots_of(turn));
    sums = sums + body(team, given, at, load<Width>(slots), load<Width>(slots + (threads * Width)));
  }
#pragma unroll
  for (int sum = 0; sum < Sums; ++sum)
    store(partials + (((Index{blockIdx.x} * Sums) + sum) * threads * Width) + at.column, sums[sum]);
}

// A block has 32 columns of one sum, and each eight of its lanes a share of the partial sums.
template <int Sums>
struct AddPartials {
  static constexpr int kThreads = 512;
  static constexpr int kShares = kThreads / 8;

  const float* partials;
  int blocks;
  int pitch;
  int columns;
  Pack<float*, Sums> results;

  __device__ void operator()(int block, int thread) const {
    __shared__ Stored<float, 4> shares[kShares][8];
    const int first = block * kLanes;
    Floats<4> total{};
#pragma unroll 4
    for (int part = thread / 8; part < blocks; part += kShares)
      total = total + load<4>(partials + (Index{part} * Sums * pitch) + first + (thread % 8 * 4));
    shares[thread / 8][thread % 8] = narrowed<float>(total);
    __syncthreads();
    if (thread >= kLanes) return;
    const float sum = sum_of(
        pack_of<kShares>([&](int at) { return __uint_as_float(shares[at][thread / 4].words[thread % 4]); }));
#pragma unroll
    for (int result = 0; result < Sums; ++result) {
      const int column = first + thread - (result * pitch);
      if (column >= 0 && column < columns) results[result][column] = sum;
    }
  }
};

struct RowNumber {
  __device__ int operator()(int row) const { return row; }
};

template <int Width, int Sums, typename Body, typename OfRow>
void sum_columns(Call& call, Array<Bfloat16, 2> a, Array<Bfloat16, 2> b, Pack<float*, Sums> results,
                 Body body, OfRow of_row) {
  const int columns = extent(a, 1);
  const int threads = round_up(ceil_div(columns > 0 ? columns : 1, Width), kLanes);
  require(threads <= kMostColumnThreads, "this solution takes at most 16384 columns");
  const auto blocks =
      static_cast<int>(clamped<Index>(a.shape[0], 1, multiprocessors() * (kMostColumnThreads / threads)));
  const int pitch = threads * Width;
  float* const partials = call.scratch<float>(Index{blocks} * Sums * pitch).data;
  launch_grid(call, {blocks, threads, kColumnStages * 2 * pitch * 2},
              columns_kernel<Width, Sums, Body, OfRow>, a, b, partials, body, of_row);
  for_blocks<AddPartials<Sums>::kThreads>(call, Sums * pitch / kLanes,
                                          AddPartials<Sums>{partials, blocks, pitch, columns, results});
}

}  // namespace detail

/// `body(team, of_row(row), place, pack of a, pack of b)` returns `Sums` packs, whose sums over the rows are
/// the results. Beyond the last column `a` and `b` are zero. `of_row` runs a row ahead, which hides its
/// loads.
template <int Sums, typename Body, typename OfRow = detail::RowNumber>
void sum_columns(Call& call, Array<Bfloat16, 2> a, Array<Bfloat16, 2> b, Pack<float*, Sums> results,
                 Body body, OfRow of_row = {}) {
  if (a.shape[1] <= 8 * detail::kMostColumnThreads) {
    detail::sum_columns<8>(call, a, b, results, body, of_row);
  } else {
    detail::sum_columns<16>(call, a, b, results, body, of_row);
  }
}

/// What `body` returns.
template <typename First, typename... Others>
__device__ Pack<First, 1 + sizeof...(Others)> terms(const First& first, const Others&... others) {
  return {{first, others...}};
}

}  // namespace nearlight::kit
