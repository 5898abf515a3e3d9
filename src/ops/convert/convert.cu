// A block converts one piece of one array. Elements move singly, since a parameter may start anywhere.
#include "cuda/element.cuh"
#include "cuda/launch.cuh"
#include "cuda/reduce.cuh"
#include "ops/convert/convert.hpp"

namespace nearlight::convert::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kPerThread = 16;
constexpr int kPiece = kThreads * kPerThread;

struct Table {
  Pair pairs[kMostPairs];
  int first_block[kMostPairs];
  Way way;
};

template <class To, class From>
__device__ void convert_piece(To* to, const From* from, std::int64_t first, std::int64_t count) {
  From values[kPerThread];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) values[i] = from[min(first + i * kThreads, count - 1)];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    if (first + i * kThreads < count) to[first + i * kThreads] = static_cast<To>(values[i]);
  }
}

__global__ void __launch_bounds__(kThreads) convert_arrays(const __grid_constant__ Table table) {
  int index = kMostPairs - 1;
  while (table.first_block[index] > cuda::block_index()) --index;
  const Pair& pair = table.pairs[index];
  const std::int64_t first =
      std::int64_t{cuda::block_index() - table.first_block[index]} * kPiece + cuda::thread_index();
  const auto convert = [&]<class Narrow>(Narrow* narrow) {
    if (table.way == Way::widen) {
      convert_piece(pair.wide, narrow, first, pair.count);
    } else {
      convert_piece(narrow, pair.wide, first, pair.count);
    }
  };
  if (pair.narrow_dtype == DType::bf16) {
    convert(static_cast<__nv_bfloat16*>(pair.narrow));
  } else {
    convert(static_cast<__half*>(pair.narrow));
  }
}

}  // namespace

void run(const Pairs& pairs, Way way, StreamView stream) {
  Table table{};
  table.way = way;
  int blocks = 0;
  for (std::size_t i = 0; i < kMostPairs; ++i) {
    table.pairs[i] = pairs[i];
    table.first_block[i] = blocks;
    blocks += static_cast<int>(ceil_div(pairs[i].count, kPiece));
  }
  cuda::launch<convert_arrays>({"convert", stream, blocks, kThreads, 0, cuda::Start::after_previous}, table);
}

}  // namespace nearlight::convert::gpu
