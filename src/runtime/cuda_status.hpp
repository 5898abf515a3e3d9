#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "nearlight/error.hpp"

namespace nearlight {

/// Throws OutOfMemory or DeviceError, naming `action`, unless `status` is success.
inline void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or a later, unrelated check would report it again
  const std::string message = std::string(action) + ": " + cudaGetErrorString(status);
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory(message);
  throw DeviceError(message);
}

}  // namespace nearlight
