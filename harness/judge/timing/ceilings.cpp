#include "judge/timing/ceilings.hpp"

#include <omp.h>

#include <algorithm>
#include <cstring>
#include <string>

#include "judge/timing/protocol.hpp"
#include "kit/blas.hpp"
#include "nearlight/runtime.hpp"

#if NEARLIGHT_HAS_CUDA
#include <cublasLt.h>

#include "cuda/toolkit_library.hpp"
#endif

namespace nearlight::harness {
namespace {

constexpr std::size_t kMiB = std::size_t{1} << 20U;
constexpr std::uint8_t kSmallNumber = 0x3C;  // repeated, a normal number in every dtype

double best_seconds(Timer& timer, const Action& call) {
  const Timing timing = measure(timer, {.warmup_calls = 1, .timed_calls = 5}, [] {}, call);
  return std::ranges::min(timing.samples_us) / 1e6;
}

Buffer filled(Device device, StreamView stream, std::size_t bytes) {
  Buffer buffer(device, bytes);
  fill_bytes(buffer.data(), device, kSmallNumber, bytes, stream);
  return buffer;
}

void copy_on_all_cores(char* to, const char* from, std::size_t bytes) {
  constexpr std::size_t kPiece = 2 * kMiB;
#pragma omp parallel for
  for (std::size_t at = 0; at < bytes; at += kPiece)
    std::memcpy(to + at, from + at, std::min(kPiece, bytes - at));
}

template <typename Real>
double cpu_product_rate(Timer& timer) {
  // A few cores reach their peak on a product that takes an eighth of the time.
  const int n = omp_get_max_threads() > 4 ? 2048 : 1024;
  const Buffer a = filled(Device::cpu(), {}, sizeof(Real) * n * n);
  const Buffer b = filled(Device::cpu(), {}, a.bytes());
  const Buffer c(Device::cpu(), a.bytes());
  return 2.0 * n * n * n / best_seconds(timer, [&] {
           blas_gemm(n, n, n, {a.data(), n, false}, {b.data(), n, true}, static_cast<Real*>(c.data()));
         });
}

#if NEARLIGHT_HAS_CUDA

const cuda::ToolkitLibrary& cublas_lt() {
  static const cuda::ToolkitLibrary library("cublasLt");
  return library;
}

void check_cublas(cublasStatus_t status, const char* function) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw DeviceError(std::string(function) + ": cuBLAS status " + std::to_string(status));
}

#define NEARLIGHT_FROM_LT(name, ...) \
  check_cublas(cublas_lt().function<decltype(name)>(#name)(__VA_ARGS__), #name)

struct SquareProduct {
  int extent;
  std::size_t operand_bytes;
  std::size_t result_bytes;
  cudaDataType operand;
  cudaDataType result;
  cublasComputeType_t compute = CUBLAS_COMPUTE_32F;
  cudaDataType scale = CUDA_R_32F;
};

// The slow ones are smaller, since a consumer's GPU would take seconds over each.
SquareProduct square_product_in(FlopsDtype dtype) {
  switch (dtype) {
    case FlopsDtype::float8:
      return {8192, 1, 2, CUDA_R_8F_E4M3, CUDA_R_16BF};
    case FlopsDtype::int8:
      return {8192, 1, 4, CUDA_R_8I, CUDA_R_32I, CUBLAS_COMPUTE_32I, CUDA_R_32I};
    case FlopsDtype::tf32:
      return {8192, 4, 4, CUDA_R_32F, CUDA_R_32F, CUBLAS_COMPUTE_32F_FAST_TF32};
    case FlopsDtype::float32:
      return {4096, 4, 4, CUDA_R_32F, CUDA_R_32F};
    case FlopsDtype::float64:
      return {4096, 8, 8, CUDA_R_64F, CUDA_R_64F, CUBLAS_COMPUTE_64F, CUDA_R_64F};
    case FlopsDtype::bfloat16:
      break;
  }
  return {8192, 2, 2, CUDA_R_16BF, CUDA_R_16BF};
}

double gpu_product_rate(Device device, StreamView stream, Timer& timer, FlopsDtype dtype) {
  const SquareProduct product = square_product_in(dtype);
  const int n = product.extent;
  const Buffer a = filled(device, stream, product.operand_bytes * n * n);
  const Buffer b = filled(device, stream, a.bytes());
  const Buffer c(device, product.result_bytes * n * n);
  const Buffer workspace(device, 32 * kMiB);

  cublasLtMatrixLayoutOpaque_t operand{};
  cublasLtMatrixLayoutOpaque_t result{};
  cublasLtMatmulDescOpaque_t operation{};
  NEARLIGHT_FROM_LT(cublasLtMatrixLayoutInit_internal, &operand, sizeof(operand), product.operand, n, n, n);
  NEARLIGHT_FROM_LT(cublasLtMatrixLayoutInit_internal, &result, sizeof(result), product.result, n, n, n);
  NEARLIGHT_FROM_LT(cublasLtMatmulDescInit_internal, &operation, sizeof(operation), product.compute,
                    product.scale);
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
    NEARLIGHT_FROM_LT(cublasLtMatmulDescSetAttribute, &operation, attribute, &value, sizeof(value));
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);  // the only layout of the 8-bit products
  if (dtype == FlopsDtype::float8) set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, std::int8_t{1});
  const double wide_one = 1;
  const float narrow_one = 1;
  const std::int32_t whole_one = 1;
  const void* one = &narrow_one;
  if (product.scale == CUDA_R_64F) one = &wide_one;
  if (product.scale == CUDA_R_32I) one = &whole_one;
  const double zero = 0;  // its first bytes are a zero in the other types too

  cublasLtHandle_t made = nullptr;
  NEARLIGHT_FROM_LT(cublasLtCreate, &made);
  const std::shared_ptr<cublasLtContext> handle(
      made, cublas_lt().function<decltype(cublasLtDestroy)>("cublasLtDestroy"));
  return 2.0 * n * n * n / best_seconds(timer, [&] {
           NEARLIGHT_FROM_LT(cublasLtMatmul, handle.get(), &operation, one, a.data(), &operand, b.data(),
                             &operand, &zero, c.data(), &result, c.data(), &result, nullptr, workspace.data(),
                             workspace.bytes(), static_cast<cudaStream_t>(stream.handle));
         });
}

#undef NEARLIGHT_FROM_LT

#endif

}  // namespace

FlopsDtype flops_dtype_on(Device device, FlopsDtype wanted) {
  constexpr int kFirstWithFloat8 = 89;
  if (!device.is_cuda()) return wanted == FlopsDtype::float64 ? wanted : FlopsDtype::float32;
  const bool lacks_it =
      wanted == FlopsDtype::float8 && properties_of(device).compute_capability < kFirstWithFloat8;
  return lacks_it ? FlopsDtype::bfloat16 : wanted;
}

double measure_copy_rate(Device device, StreamView stream, Timer& timer) {
  const DeviceScope scope(device);
  const std::size_t bytes =
      std::min((device.is_cuda() ? 1024 : 256) * kMiB, properties_of(device).memory_bytes / 16);
  const Buffer from = filled(device, stream, bytes);
  const Buffer to(device, bytes);
  return 2 * static_cast<double>(bytes) / best_seconds(timer, [&] {
           if (device.is_cuda()) {
             copy_bytes(to.data(), device, from.data(), device, bytes, stream);
           } else {
             copy_on_all_cores(static_cast<char*>(to.data()), static_cast<const char*>(from.data()), bytes);
           }
         });
}

double measure_product_rate(Device device, [[maybe_unused]] StreamView stream, Timer& timer,
                            FlopsDtype dtype) {
  const DeviceScope scope(device);
#if NEARLIGHT_HAS_CUDA
  if (device.is_cuda()) return gpu_product_rate(device, stream, timer, dtype);
#endif
  return dtype == FlopsDtype::float64 ? cpu_product_rate<double>(timer) : cpu_product_rate<float>(timer);
}

}  // namespace nearlight::harness
