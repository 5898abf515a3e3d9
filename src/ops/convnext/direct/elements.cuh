#pragma once

#include "cuda/element.cuh"
#include "cuda/ptx/async_copy.cuh"

namespace nearlight::convnext::direct {

template <class T>
__device__ cuda::Octet octet_at(const void* tensor, std::int64_t offset) {
  return cuda::PackedOctet<T>::load(tensor, offset).unpacked();
}

template <class T>
__device__ void prefetch_at(const void* tensor, std::int64_t offset) {
  ptx::prefetch_to_l2(static_cast<const T*>(tensor) + offset);
}

}  // namespace nearlight::convnext::direct
