// A block takes a row, cuts it into groups, and finds each group's largest score in one pass. The K best
// scores lie in the K best groups and are no lower than the last of those groups' largest. So only these
// groups are read again, and little more than K of their scores are left to rank.
#include <cmath>

#include "kit/launch.cuh"

using namespace nearlight::kit;

namespace {

constexpr int kThreads = 512;
constexpr int kGroups = 256;
constexpr int kMostWanted = 256;
constexpr int kLoadsInFlight = 16;  // a lane's, in the first pass
constexpr int kLoadsPerRound = 4;   // a thread's, in the second
constexpr int kMostKept = 512;      // between rounds; only many ties or a sorted row exceed it

/// A larger key comes first: it holds the score, and behind it the position's complement.
using Key = std::uint64_t;

struct SharedStorage {
  Key candidates[kMostKept + (kThreads * kLoadsPerRound)];
  Key best[kMostWanted];
  int group_starts[kMostWanted];
  int candidate_count;
};

/// Bits that compare as the floats do. The addition turns -0 into 0.
__device__ unsigned ordered(float score) {
  const unsigned bits = __float_as_uint(score + 0.0F);
  return bits >= 0x80000000U ? ~bits : bits | 0x80000000U;
}

__device__ Key key_of(unsigned ordered_score, int position) {
  return (Key{ordered_score} << 32U) | ~static_cast<unsigned>(position);
}
__device__ int position_of(Key key) { return static_cast<int>(~static_cast<unsigned>(key)); }

/// Puts the first `wanted` of `count` candidates into `best`, by counting those that beat each.
__device__ void rank_candidates(SharedStorage& shared, int count, int wanted) {
  for (int at = static_cast<int>(threadIdx.x); at < count; at += kThreads) {
    const Key key = shared.candidates[at];
    int rank = 0;
    for (int other = 0; other < count; ++other) rank += shared.candidates[other] > key ? 1 : 0;
    if (rank < wanted) shared.best[rank] = key;
  }
  __syncthreads();
}

/// A group's key is its largest score at its first position.
__device__ void find_group_keys(SharedStorage& shared, const float* row, int columns, int groups,
                                int length) {
  const auto lane = static_cast<int>(threadIdx.x % kLanes);
  for (auto group = static_cast<int>(threadIdx.x / kLanes); group < groups; group += kThreads / kLanes) {
    const float* const scores = row + (group * length);
    const int count = min(length, columns - (group * length));
    float largest = -INFINITY;
    for (int first = lane; first < count; first += kLanes * kLoadsInFlight) {
      float loaded[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        loaded[i] = first + (i * kLanes) < count ? scores[first + (i * kLanes)] : -INFINITY;
      }
#pragma unroll
      for (const float score : loaded) largest = fmaxf(largest, score);
    }
    const unsigned of_group = __reduce_max_sync(kAllLanes, ordered(largest));
    if (lane == 0) shared.candidates[group] = key_of(of_group, group * length);
  }
  __syncthreads();
}

/// Adds the scores of one round, from number `first` of the chosen groups' `count` on, that reach `floor`.
__device__ void collect(SharedStorage& shared, const float* row, int columns, int length, int first,
                        int count, Key floor) {
  int positions[kLoadsPerRound];
  float scores[kLoadsPerRound] = {};
#pragma unroll
  for (int i = 0; i < kLoadsPerRound; ++i) {
    const int at = first + (i * kThreads) + static_cast<int>(threadIdx.x);
    positions[i] = at < count ? shared.group_starts[at / length] + (at % length) : columns;
    if (positions[i] < columns) scores[i] = row[positions[i]];
  }
#pragma unroll
  for (int i = 0; i < kLoadsPerRound; ++i) {
    const Key key = key_of(ordered(scores[i]), positions[i]);
    if (positions[i] < columns && key >= floor)
      shared.candidates[atomicAdd(&shared.candidate_count, 1)] = key;
  }
}

__global__ void __launch_bounds__(kThreads, 3)
    top_k_kernel(const float* scores, Int32* best, int columns, int wanted) {
  __shared__ SharedStorage shared;
  const auto thread = static_cast<int>(threadIdx.x);
  const float* const row = scores + (Index{blockIdx.x} * columns);
  const int length = nearlight::round_up(nearlight::ceil_div(columns, kGroups), kLanes);
  const int groups = nearlight::ceil_div(columns, length);
  find_group_keys(shared, row, columns, groups, length);
  rank_candidates(shared, groups, wanted);

  const int chosen = min(groups, wanted);
  Key floor = groups < wanted ? 0 : shared.best[wanted - 1] >> 32U << 32U;
  if (thread < chosen) shared.group_starts[thread] = position_of(shared.best[thread]);
  if (thread == 0) shared.candidate_count = 0;
  __syncthreads();

  for (int first = 0; first < chosen * length; first += kThreads * kLoadsPerRound) {
    collect(shared, row, columns, length, first, chosen * length, floor);
    __syncthreads();
    const int count = shared.candidate_count;
    __syncthreads();
    if (count <= kMostKept) continue;
    rank_candidates(shared, count, wanted);
    floor = shared.best[wanted - 1];
    if (thread < wanted) shared.candidates[thread] = shared.best[thread];
    if (thread == 0) shared.candidate_count = wanted;
    __syncthreads();
  }
  rank_candidates(shared, shared.candidate_count, wanted);
  if (thread < wanted) best[(Index{blockIdx.x} * wanted) + thread] = position_of(shared.best[thread]);
}

void solve(Call& call) {
  const auto scores = call.input<float, 2>(0);
  const auto best = call.output<Int32, 2>(0);
  if (best.shape[1] > kMostWanted || best.shape[1] > scores.shape[1] || scores.shape[1] > (1 << 30)) {
    throw Failure("this solution takes K up to 256 and up to N, and N up to 2^30");
  }
  if (best.size() == 0) return;
  launch(call, top_k_kernel, scores.shape[0], kThreads, scores.data, best.data,
         static_cast<int>(scores.shape[1]), static_cast<int>(best.shape[1]));
}

}  // namespace

NEARLIGHT_ENTRY(solve)
