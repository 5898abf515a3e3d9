// A stable counting sort over tiles of choices, in four kernels:
//
// 1. count:   how often each tile chooses each expert;
// 2. sum:     for each expert, the choices in earlier tiles, and in all;
// 3. lay out: where each expert's blocks start, whose they are, and their padding;
// 4. place:   a tile sorts itself in shared memory, so that it writes each expert's choices in one piece.
#include "kit/launch.cuh"

using namespace nearlight::kit;

namespace {

constexpr int kExpertBits = 9;
constexpr int kThreads = 1 << kExpertBits;  // thread e looks after expert e
constexpr int kWarps = kThreads / kLanes;
constexpr int kTurns = 8;
constexpr int kTile = kThreads * kTurns;

struct Problem {
  const Int32* experts;
  Int32* blocks;
  Int32* block_experts;
  Int32* starts;
  Int32* tile_counts;  // [expert_count, tiles]
  Int32* totals;
  int choices;
  int expert_count;
  int block_size;
  int places;
  int tiles;
};

struct Sums {
  int earlier;
  int all;
};

/// Over the block's threads, which must all call it.
__device__ Sums sum_over_block(int value) {
  __shared__ int of_warps[kWarps];
  const auto lane = static_cast<int>(threadIdx.x % kLanes);
  const auto warp = static_cast<int>(threadIdx.x / kLanes);
  int so_far = value;
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const int more = __shfl_up_sync(kAllLanes, so_far, distance);
    if (lane >= distance) so_far += more;
  }
  if (lane == kLanes - 1) of_warps[warp] = so_far;
  __syncthreads();
  const int of_lane = lane < kWarps ? of_warps[lane] : 0;
  __syncthreads();
  const int of_earlier_warps = __reduce_add_sync(kAllLanes, lane < warp ? of_lane : 0);
  const int of_all_warps = __reduce_add_sync(kAllLanes, of_lane);
  return {of_earlier_warps + so_far - value, of_all_warps};
}

/// A warp has neighbouring choices, and a turn has neighbours in its lanes.
__device__ int place_in_tile(int turn) {
  return static_cast<int>((((threadIdx.x / kLanes * kTurns) + turn) * kLanes) + (threadIdx.x % kLanes));
}

/// -1 behind the last choice.
__device__ void load_tile(const Problem& p, int (&experts)[kTurns]) {
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const Index choice = (Index{blockIdx.x} * kTile) + place_in_tile(turn);
    experts[turn] = choice < p.choices ? p.experts[choice] : -1;
  }
}

__global__ void __launch_bounds__(kThreads) count_kernel(Problem p) {
  __shared__ int counts[kThreads];
  const auto own = static_cast<int>(threadIdx.x);
  int experts[kTurns];
  load_tile(p, experts);
  counts[own] = 0;
  __syncthreads();
#pragma unroll
  for (const int expert : experts) {
    if (expert >= 0) atomicAdd(&counts[expert], 1);
  }
  __syncthreads();
  if (own < p.expert_count) p.tile_counts[(Index{own} * p.tiles) + blockIdx.x] = counts[own];
}

__global__ void __launch_bounds__(kThreads) sum_kernel(Problem p) {
  Int32* const counts = p.tile_counts + (Index{blockIdx.x} * p.tiles);
  int total = 0;
  for (int first = 0; first < p.tiles; first += kThreads) {
    const int tile = first + static_cast<int>(threadIdx.x);
    const Sums sums = sum_over_block(tile < p.tiles ? counts[tile] : 0);
    if (tile < p.tiles) counts[tile] = total + sums.earlier;
    total += sums.all;
  }
  if (threadIdx.x == 0) p.totals[blockIdx.x] = total;
}

// The block behind the last expert's fills what no expert uses.
__global__ void __launch_bounds__(kThreads) lay_out_kernel(Problem p) {
  const auto expert = static_cast<int>(blockIdx.x);
  const auto thread = static_cast<int>(threadIdx.x);
  const bool is_rest = expert == p.expert_count;
  const int start =
      sum_over_block(thread < expert ? nearlight::round_up(p.totals[thread], p.block_size) : 0).all;
  const int chosen = is_rest ? 0 : p.totals[expert];
  const int end = is_rest ? p.places : start + nearlight::round_up(chosen, p.block_size);
  if (thread == 0) p.starts[expert] = start;
  for (Index at = Index{start} + chosen + thread; at < end; at += kThreads) p.blocks[at] = p.choices;
  for (Index block = (start / p.block_size) + thread; block < end / p.block_size; block += kThreads) {
    p.block_experts[block] = is_rest ? -1 : expert;
  }
}

/// The lanes that have the same expert. A vote on each bit is faster than the match instruction where most
/// differ.
__device__ unsigned lanes_alike(int expert) {
  unsigned lanes = __ballot_sync(kAllLanes, expert >= 0);
#pragma unroll
  for (int bit = 0; bit < kExpertBits; ++bit) {
    const bool is_set = (expert & (1 << bit)) != 0;
    const unsigned with_bit = __ballot_sync(kAllLanes, is_set);
    lanes &= is_set ? with_bit : ~with_bit;
  }
  return lanes;
}

__global__ void __launch_bounds__(kThreads, 3) place_kernel(Problem p) {
  __shared__ std::uint16_t of_warps[kWarps][kThreads];  // first counts, then places in the sorted tile
  __shared__ int sorted[kTile];                         // expert · kTile + place in the tile
  __shared__ int shifts[kThreads];                      // from the sorted tile to the result
  const auto own = static_cast<int>(threadIdx.x);
  int experts[kTurns];
  load_tile(p, experts);
  const int target =
      own < p.expert_count ? p.starts[own] + p.tile_counts[(Index{own} * p.tiles) + blockIdx.x] : 0;
#pragma unroll
  for (auto& counts : of_warps) counts[own] = 0;
  __syncthreads();

  std::uint16_t* const of_warp = of_warps[own / kLanes];
  int ranks[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int expert = experts[turn];
    const unsigned alike = lanes_alike(expert);
    const int lower_lanes = __popc(alike & ((1U << (own % kLanes)) - 1));
    ranks[turn] = expert >= 0 ? of_warp[expert] + lower_lanes : 0;
    __syncwarp();
    if (expert >= 0 && lower_lanes == 0)
      of_warp[expert] = static_cast<std::uint16_t>(ranks[turn] + __popc(alike));
    __syncwarp();
  }
  __syncthreads();

  int count = 0;
#pragma unroll
  for (const auto& counts : of_warps) count += counts[own];
  const Sums sums = sum_over_block(count);
  shifts[own] = target - sums.earlier;
  int next = sums.earlier;
#pragma unroll
  for (auto& counts : of_warps) {
    const int of_this_warp = counts[own];
    counts[own] = static_cast<std::uint16_t>(next);
    next += of_this_warp;
  }
  __syncthreads();

#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int expert = experts[turn];
    if (expert >= 0) sorted[of_warp[expert] + ranks[turn]] = (expert * kTile) + place_in_tile(turn);
  }
  __syncthreads();
  for (int at = own; at < sums.all; at += kThreads) {
    const auto entry = static_cast<unsigned>(sorted[at]);
    p.blocks[shifts[entry / kTile] + at] = static_cast<Int32>((blockIdx.x * kTile) + (entry % kTile));
  }
}

void solve(Call& call) {
  const auto experts = call.input<Int32, 2>(0);
  const auto blocks = call.output<Int32, 2>(0);
  const auto starts = call.output<Int32, 1>(2);
  const Index expert_count = starts.size() - 1;
  if (expert_count > kThreads) throw Failure("this solution takes at most 512 experts");
  const Index tiles = nearlight::ceil_div(experts.size(), kTile);
  const Problem problem{.experts = experts.data,
                        .blocks = blocks.data,
                        .block_experts = call.output<Int32, 1>(1).data,
                        .starts = starts.data,
                        .tile_counts = call.scratch<Int32>(expert_count * tiles).data,
                        .totals = call.scratch<Int32>(expert_count).data,
                        .choices = count_as_int(experts.size()),
                        .expert_count = static_cast<int>(expert_count),
                        .block_size = count_as_int(blocks.shape[1]),
                        .places = count_as_int(blocks.size()),
                        .tiles = static_cast<int>(tiles)};
  launch(call, count_kernel, tiles, kThreads, problem);
  launch(call, sum_kernel, expert_count, kThreads, problem);
  launch(call, lay_out_kernel, expert_count + 1, kThreads, problem);
  launch(call, place_kernel, tiles, kThreads, problem);
}

}  // namespace

NEARLIGHT_ENTRY_WITH_SCRATCH(solve)
