// Eight neighbouring words of a row hold an 8×8 block of weights, which a thread transposes in its registers.
// A warp reads 1 KB in one piece, and writes 128 bytes to each of eight rows.
#include "kit/launch.cuh"

using namespace nearlight::kit;

namespace {

constexpr int kThreads = 256;

// Swaps the blocks of `Size` nibbles that lie off the diagonal.
template <int Size>
__device__ void swap_blocks(unsigned (&words)[8], unsigned lower_blocks) {
#pragma unroll
  for (int row = 0; row < 8; ++row) {
    if ((row & Size) != 0) continue;
    const unsigned difference = ((words[row] >> (4 * Size)) ^ words[row + Size]) & lower_blocks;
    words[row] ^= difference << (4 * Size);
    words[row + Size] ^= difference;
  }
}

__global__ void __launch_bounds__(kThreads)
    repack_kernel(const uint4* by_rows, Array<Int32, 2> by_columns, unsigned blocks) {
  const unsigned block = (blockIdx.x * kThreads) + threadIdx.x;
  if (block >= blocks) return;
  const uint4 left = by_rows[2 * Index{block}];
  const uint4 right = by_rows[(2 * Index{block}) + 1];
  unsigned words[8] = {left.x, left.z, right.x, right.z, left.y, left.w, right.y, right.w};  // AWQ's order
  swap_blocks<4>(words, 0x0000FFFFU);
  swap_blocks<2>(words, 0x00FF00FFU);
  swap_blocks<1>(words, 0x0F0F0F0FU);
  const auto columns = static_cast<unsigned>(by_columns.shape[1]);
  Int32* const corner = by_columns.data + (8 * Index{block - (block % columns)}) + (block % columns);
#pragma unroll
  for (int row = 0; row < 8; ++row) corner[row * Index{columns}] = static_cast<Int32>(words[row]);
}

void solve(Call& call) {
  const auto by_rows = call.input<Int32, 2>(0);
  const Index blocks = count_as_int(by_rows.size() / 8);
  launch(call, repack_kernel, nearlight::ceil_div(blocks, kThreads), kThreads,
         reinterpret_cast<const uint4*>(by_rows.data), call.output<Int32, 2>(0),
         static_cast<unsigned>(blocks));
}

}  // namespace

NEARLIGHT_ENTRY(solve)
