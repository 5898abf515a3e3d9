// Parallel loops for references and starters. A file that exports with NEARLIGHT_EXPORT_LOOPS is written once
// and compiled twice: to OpenMP for the CPU, and to kernels with one thread an index for the GPU.
#pragma once

#include <utility>

#include "kit/call.hpp"

#ifdef __CUDACC__
#include "kit/launch.cuh"
#define NEARLIGHT_IN_LOOP __device__
#else
/// Marks a function that loops call.
#define NEARLIGHT_IN_LOOP
#endif

namespace nearlight::kit {
namespace detail {

/// Calls `body` with the index that is number `at` in row-major order.
template <typename Flat, int Rank, typename Body, int... Axes>
NEARLIGHT_IN_LOOP void visit(Flat at, const Shape<Rank>& shape, const Body& body,
                             std::integer_sequence<int, Axes...> /*axes*/) {
  Index index[Rank];
  for (int axis = Rank - 1; axis > 0; --axis) {
    index[axis] = at % static_cast<Flat>(shape[axis]);
    at /= static_cast<Flat>(shape[axis]);
  }
  index[0] = at;
  body(index[Axes]...);
}

#ifdef __CUDACC__
// `Flat` has 32 bits where that is enough, since 64-bit division is slow.
template <typename Flat, int Rank, typename Body>
__global__ void loop_kernel(Flat count, Shape<Rank> shape, Body body) {
  const Flat at = (Flat{blockIdx.x} * blockDim.x) + threadIdx.x;
  if (at < count) visit(at, shape, body, std::make_integer_sequence<int, Rank>());
}
#endif

}  // namespace detail

/// body(i, j, ...) at every index of `shape`, in any order. It does nothing where the call only sizes.
template <int Rank, typename Body>
void for_each(const Call& call, Shape<Rank> shape, Body body) {
  const Index count = call.only_sizes() ? 0 : shape.elements();
#ifdef __CUDACC__
  constexpr int kBlock = 256;
  const Index blocks = ceil_div(count, kBlock);
  if (count <= INT32_MAX) {
    launch(call, detail::loop_kernel<unsigned, Rank, Body>, blocks, kBlock, static_cast<unsigned>(count),
           shape, body);
  } else {
    launch(call, detail::loop_kernel<Index, Rank, Body>, blocks, kBlock, count, shape, body);
  }
#else
#pragma omp parallel for
  for (Index at = 0; at < count; ++at)
    detail::visit(at, shape, body, std::make_integer_sequence<int, Rank>());
#endif
}

NEARLIGHT_IN_LOOP inline void add_atomically(Int32& counter, Int32 amount) {
#ifdef __CUDACC__
  atomicAdd(&counter, amount);
#else
  __atomic_fetch_add(&counter, amount, __ATOMIC_RELAXED);
#endif
}

}  // namespace nearlight::kit

#define NEARLIGHT_EXPORT_LOOPS(compute) NEARLIGHT_ENTRY_WITH_SCRATCH(compute)
