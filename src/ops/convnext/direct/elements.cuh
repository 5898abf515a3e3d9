#pragma once

#include "cuda/element.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "ops/convnext/direct/steps.hpp"

namespace nearlight::convnext::direct {

/// Calls `visit` with a value of the type that everything has.
template <class Visitor>
void with_type_of(const Call& call, const Visitor& visit) {
  if (call.problem.dtype == DType::bf16) {
    visit(__nv_bfloat16{});
  } else if (call.problem.dtype == DType::f16) {
    visit(__half{});
  } else {
    visit(float{});
  }
}

template <class T>
__device__ cuda::Octet octet_at(const void* tensor, std::int64_t offset) {
  return cuda::PackedOctet<T>::load(tensor, offset).unpacked();
}

template <class T>
__device__ void prefetch_at(const void* tensor, std::int64_t offset) {
  ptx::prefetch_to_l2(static_cast<const T*>(tensor) + offset);
}

}  // namespace nearlight::convnext::direct
