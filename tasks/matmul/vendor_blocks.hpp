// What the baselines on blocks need of the vendor's libraries: cuBLAS and cuSOLVER, or OpenBLAS.
#pragma once

#include "kit/loops.hpp"
#include "matmul/blocks.hpp"

#ifdef __CUDACC__
#include <map>

#include "cuda/vendor_algebra.hpp"
#else
#include <cblas.h>

#include <complex>
#endif

namespace nearlight::blocks {

#ifdef __CUDACC__

inline DType dtype_of(const Batch& batch) { return batch.parts == 2 ? DType::c128 : DType::f64; }

/// This thread's cuda::Cublas or cuda::Cusolver for the call's GPU.
template <typename Library>
Library& handle_for(const kit::Call& call) {
  static thread_local std::map<int, Library> handles;
  return handles[call.input_tensor(kFirstTensor).device.device_id];
}

/// Room for the longest workspace that `length_of` asks for a block.
template <typename Length>
cuda::Cusolver::Work solver_work(kit::Call& call, const Batch& batch, const Length& length_of) {
  int length = length_of(batch[0]);
  if (!batch.is_equal())
    batch.for_each_block([&](const Block& block) { length = std::max(length, length_of(block)); });
  return {call.scratch<double>(length * batch.parts).data, length, call.scratch<int>(batch.count).data};
}

#else

/// Calls `body` with a value of the blocks' type.
template <typename Body>
void with_number_type(const Batch& batch, const Body& body) {
  if (batch.parts == 2) return body(std::complex<double>{});
  body(double{});
}

#endif

inline void copy_blocks(const kit::Call& call, const Batch& batch, double* to, const double* from) {
  kit::for_each(call, kit::Shape{batch.doubles()}, NEARLIGHT_LAMBDA(Index at) { to[at] = from[at]; });
}

}  // namespace nearlight::blocks
