// A block has 128 columns of a run, whose rows its warps take in turn.
#include "kit/gpu/map.cuh"

using namespace nearlight::kit;

namespace {

constexpr int kMostWarps = 16;
constexpr int kAhead = 8;

template <int Width>
__global__ void __launch_bounds__(kMostWarps* kLanes, 2)
    mean_kernel(Array<float, 2> rows, const int* offsets, Array<float, 2> means, int pieces) {
  const int warps = static_cast<int>(blockDim.x) / kLanes;
  const int warp = static_cast<int>(threadIdx.x) / kLanes;
  const int run = static_cast<int>(blockIdx.x) / pieces;
  const int column =
      ((static_cast<int>(blockIdx.x) % pieces * kLanes) + (static_cast<int>(threadIdx.x) % kLanes)) * Width;
  const int begin = offsets[run];
  const int end = column < rows.shape[1] ? offsets[run + 1] : begin;
  Floats<Width> sum{};
  for (int first = begin + warp; first < end; first += kAhead * warps) {
    sum = sum + sum_of(pack_of<kAhead>([&](int next) {
            const int row = first + (next * warps);
            return row < end ? load<Width>(&rows(row, 0) + column) : Floats<Width>{};
          }));
  }
  auto* const sums = reinterpret_cast<Stored<float, Width>*>(ptx::dynamic_shared()) + threadIdx.x;
  *sums = narrowed<float>(sum);
  __syncthreads();
  if (warp > 0 || column >= rows.shape[1]) return;
  for (int other = 1; other < warps; ++other) sum = sum + widened(sums[other * kLanes]);
  store(&means(run, column), sum * (1 / static_cast<float>(max(end - begin, 1))));
}

void solve(Call& call) {
  const auto rows = call.input<float, 2>(0);
  const auto means = call.output<float, 2>(0);
  if (means.size() == 0) return;
  const int width = rows.shape[1] % 4 == 0 ? 4 : 1;
  const int pieces = nearlight::ceil_div(extent(rows, 1), kLanes * width);
  const Index blocks = means.shape[0] * pieces;
  const int rows_of_warp = blocks < multiprocessors() ? 4 : 16;
  const int threads =
      kLanes * clamped(power_of_two_from(rows.shape[0] / means.shape[0] / rows_of_warp), 1, kMostWarps);
  launch_grid(call, {blocks, threads, threads * 16}, width == 4 ? mean_kernel<4> : mean_kernel<1>, rows,
              call.input<int, 1>(1).data, means, pieces);
}

}  // namespace

NEARLIGHT_ENTRY(solve)
