// A block takes one piece of a row. Elements move singly, since a parameter may start anywhere.
#include "cuda/launch.cuh"
#include "cuda/reduce.cuh"
#include "ops/convert/dither.hpp"

namespace nearlight::convert::gpu {
namespace {
namespace dither_kernel {

constexpr int kThreads = 128;
constexpr int kPerThread = 4;
constexpr int kPiece = kThreads * kPerThread;

__global__ void __launch_bounds__(kThreads) dither_rows(const __grid_constant__ Dither job) {
  const int pieces = ceil_div(job.columns, kPiece);
  const int row = cuda::block_index() / pieces;
  const int first = cuda::block_index() % pieces * kPiece + cuda::thread_index();
  const std::int64_t start = std::int64_t{row} * job.columns;
  float values[kPerThread] = {};
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const int column = first + i * kThreads;
    if (column < job.columns)
      values[i] = job.moved(job.total[start + column], job.weight[start + column], row, column);
  }
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    if (first + i * kThreads < job.columns) job.total[start + first + i * kThreads] = values[i];
  }
}

}  // namespace dither_kernel
}  // namespace

void run(const Dither& dither, StreamView stream) {
  const std::int64_t blocks = std::int64_t{dither.rows} * ceil_div(dither.columns, dither_kernel::kPiece);
  cuda::launch<dither_kernel::dither_rows>(
      {"dither", stream, blocks, dither_kernel::kThreads, 0, cuda::Start::after_previous}, dither);
}

}  // namespace nearlight::convert::gpu
