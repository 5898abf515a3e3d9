#include "cuda/library_product.hpp"

#include <cublasLt.h>
#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>
#include <tuple>

#include "core/host_device.hpp"
#include "runtime/beside_capture.hpp"
#include "runtime/cuda_status.hpp"

#ifndef NEARLIGHT_CUDA_LIBRARY_DIR
#define NEARLIGHT_CUDA_LIBRARY_DIR "/usr/local/cuda/lib64"
#endif

namespace nearlight::cuda {
namespace {

// A copy that the process already holds, such as PyTorch's, comes first. Else only this build's major version
// is sure to suit the driver.
void* open_library() {
  for (const char* name : {"libcublasLt.so.13", "libcublasLt.so.12"}) {
    if (void* handle = dlopen(name, RTLD_NOW | RTLD_NOLOAD)) return handle;
  }
  for (const char* folder : {"", NEARLIGHT_CUDA_LIBRARY_DIR "/"}) {
    const std::string path = fmt::format("{}libcublasLt.so.{}", folder, CUDART_VERSION / 1000);
    if (void* handle = dlopen(path.c_str(), RTLD_NOW)) return handle;
  }
  return nullptr;
}

void* library() {
  static void* const handle = open_library();
  return handle;
}

template <class Function>
Function find(const char* name) {
  void* symbol = library() == nullptr ? nullptr : dlsym(library(), name);
  if (symbol == nullptr) throw DeviceError(fmt::format("cuBLASLt's {} cannot be loaded", name));
  return reinterpret_cast<Function>(symbol);
}

#define NEARLIGHT_CALL_LT(function, ...)                                                        \
  do {                                                                                          \
    static const auto loaded = find<decltype(&(function))>(#function);                          \
    if (const cublasStatus_t status = loaded(__VA_ARGS__); status != CUBLAS_STATUS_SUCCESS) {   \
      throw DeviceError(                                                                        \
          fmt::format("{} failed with cuBLAS status {}", #function, static_cast<int>(status))); \
    }                                                                                           \
  } while (false)

// One a device, for the life of the process; threads may share it.
cublasLtHandle_t current_handle() {
  static std::mutex mutex;
  static std::map<int, cublasLtHandle_t> handles;
  int device = 0;
  check_cuda(cudaGetDevice(&device), "asking for the current GPU");
  const std::scoped_lock lock(mutex);
  cublasLtHandle_t& handle = handles[device];
  if (handle == nullptr) {
    const BesideCapture beside;
    NEARLIGHT_CALL_LT(cublasLtCreate, &handle);
  }
  return handle;
}

cudaDataType native(DType dtype) {
  if (dtype == DType::f32) return CUDA_R_32F;
  return dtype == DType::bf16 ? CUDA_R_16BF : CUDA_R_16F;
}

// cuBLASLt's matrices are column-major, so it sees the transpose of each of ours.
cublasLtMatrixLayoutOpaque_t layout_of(DType dtype, int rows, int columns, int count) {
  cublasLtMatrixLayoutOpaque_t layout{};
  NEARLIGHT_CALL_LT(cublasLtMatrixLayoutInit_internal, &layout, sizeof(layout), native(dtype), columns, rows,
                    columns);
  if (count == 1) return layout;
  const std::int64_t stride = std::int64_t{rows} * columns;
  NEARLIGHT_CALL_LT(cublasLtMatrixLayoutSetAttribute, &layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &count,
                    sizeof(count));
  NEARLIGHT_CALL_LT(cublasLtMatrixLayoutSetAttribute, &layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                    &stride, sizeof(stride));
  return layout;
}

void set_bias(cublasLtMatmulDescOpaque_t& operation, const void* bias) {
  NEARLIGHT_CALL_LT(cublasLtMatmulDescSetAttribute, &operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER,
                    static_cast<const void*>(&bias), sizeof(bias));
}

cublasLtMatmulDescOpaque_t operation_of(const LibraryProduct& product) {
  const bool in_tf32 = product.allows_tf32 && product.operand_dtype == DType::f32;
  cublasLtMatmulDescOpaque_t operation{};
  NEARLIGHT_CALL_LT(cublasLtMatmulDescInit_internal, &operation, sizeof(operation),
                    in_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F);
  const auto set = [&]<class Value>(cublasLtMatmulDescAttributes_t attribute, const Value& value) {
    NEARLIGHT_CALL_LT(cublasLtMatmulDescSetAttribute, &operation, attribute, static_cast<const void*>(&value),
                      sizeof(Value));
  };
  if (product.order == Depth::along_rows) set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  if (product.order == Depth::down_columns) set(CUBLASLT_MATMUL_DESC_TRANSB, CUBLAS_OP_T);
  if (product.bias != nullptr) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set_bias(operation, product.bias);
  }
  return operation;
}

cublasLtMatmulPreferenceOpaque_t preference_for(const LibraryProduct& product, std::size_t workspace_bytes) {
  cublasLtMatmulPreferenceOpaque_t preference{};
  NEARLIGHT_CALL_LT(cublasLtMatmulPreferenceInit_internal, &preference, sizeof(preference));
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    NEARLIGHT_CALL_LT(cublasLtMatmulPreferenceSetAttribute, &preference, attribute, &value, sizeof(value));
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{workspace_bytes});
  // The other ways of splitting the depth add up in the result's dtype. Plain float32 is slow without them.
  const bool is_plain_layer =
      product.operand_dtype == DType::f32 && !product.allows_tf32 && product.order == Depth::along_rows;
  if (!is_plain_layer)
    set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  for (const auto operand :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    set(operand, std::uint32_t{16});
  }
  return preference;
}

/// All that cuBLASLt is told of a product, but for its pointers.
struct Recipe {
  cublasLtMatrixLayoutOpaque_t left;
  cublasLtMatrixLayoutOpaque_t right;
  cublasLtMatrixLayoutOpaque_t result;
  cublasLtMatmulDescOpaque_t operation;
  cublasLtMatmulAlgo_t algorithm{};
};

Recipe work_out(cublasLtHandle_t handle, const LibraryProduct& product, int count,
                std::size_t workspace_bytes) {
  const auto operand = [&](int extent, bool runs_along_rows) {
    return runs_along_rows ? layout_of(product.operand_dtype, extent, product.depth, count)
                           : layout_of(product.operand_dtype, product.depth, extent, count);
  };
  Recipe recipe{operand(product.rows, product.order != Depth::down_columns),
                operand(product.columns, product.order == Depth::along_rows),
                layout_of(product.result_dtype, product.rows, product.columns, count), operation_of(product)};
  auto preference = preference_for(product, workspace_bytes);
  cublasLtMatmulHeuristicResult_t choice{};
  int choices = 0;
  NEARLIGHT_CALL_LT(cublasLtMatmulAlgoGetHeuristic, handle, &recipe.operation, &recipe.right, &recipe.left,
                    &recipe.result, &recipe.result, &preference, 1, &choice, &choices);
  if (choices == 0) {
    throw DeviceError(fmt::format("cuBLASLt has no kernel for a {}×{}×{} product", product.rows,
                                  product.columns, product.depth));
  }
  recipe.algorithm = choice.algo;
  return recipe;
}

// Asking cuBLASLt for a kernel takes longer than launching it.
Recipe recipe_for(cublasLtHandle_t handle, const LibraryProduct& p, int count, std::size_t workspace_bytes) {
  constexpr std::size_t kMostRecipes = 1024;
  // The choice may depend on how far the bias is aligned, up to 256 bytes.
  const int bias_alignment =
      p.bias == nullptr ? -1 : std::countr_zero(reinterpret_cast<std::uintptr_t>(p.bias) | 256U);
  const std::tuple key(handle, p.rows, p.columns, p.depth, p.order, p.operand_dtype, p.result_dtype,
                       bias_alignment, p.allows_tf32, count, workspace_bytes);
  static std::mutex mutex;
  static auto& known =
      *new std::map<std::remove_const_t<decltype(key)>, Recipe>;  // other threads may still run at exit
  const std::scoped_lock lock(mutex);
  if (const auto found = known.find(key); found != known.end()) return found->second;
  if (known.size() == kMostRecipes) known.clear();
  return known.emplace(key, work_out(handle, p, count, workspace_bytes)).first->second;
}

// `count` products, whose operands and results each lie one after another.
void run_batch(const LibraryProduct& product, int count, const Context& context) {
  constexpr std::size_t kLibraryAlignment = 256;
  const auto address = reinterpret_cast<std::uintptr_t>(context.workspace);
  void* workspace = static_cast<std::byte*>(context.workspace) +
                    (kLibraryAlignment - address % kLibraryAlignment) % kLibraryAlignment;
  const std::size_t workspace_bytes = context.workspace_bytes - kLibraryAlignment;

  cublasLtHandle_t handle = current_handle();
  auto [left, right, result, operation, algorithm] = recipe_for(handle, product, count, workspace_bytes);
  if (product.bias != nullptr) set_bias(operation, product.bias);
  const float one = 1;
  const float addend_weight = product.addend != nullptr ? 1 : 0;
  NEARLIGHT_CALL_LT(cublasLtMatmul, handle, &operation, &one, product.right, &right, product.left, &left,
                    &addend_weight, product.addend != nullptr ? product.addend : product.result, &result,
                    product.result, &result, &algorithm, workspace, workspace_bytes,
                    static_cast<cudaStream_t>(context.stream.handle));
}

// In TF32, cuBLASLt may leave a long sum with a small result to a few multiprocessors.
int ranges_of(const LibraryProduct& product, std::size_t parts_bytes) {
  constexpr int kTile = 128;
  constexpr int kWantedTiles = 256;
  constexpr int kLeastRangeDepth = 256;
  const bool in_tf32 = product.allows_tf32 && product.operand_dtype == DType::f32;
  if (!in_tf32 || product.order != Depth::down_columns || product.bias != nullptr ||
      product.addend != nullptr)
    return 1;
  const std::int64_t tiles = std::int64_t{ceil_div(product.rows, kTile)} * ceil_div(product.columns, kTile);
  const auto room = static_cast<std::int64_t>(parts_bytes / (sizeof(float) * kTile * kTile));
  // One more part takes the remainder.
  return static_cast<int>(
      std::min({kWantedTiles / tiles, room / tiles - 1, std::int64_t{product.depth / kLeastRangeDepth}}));
}

}  // namespace

bool has_library_products() { return library() != nullptr; }

void run(const LibraryProduct& product, const Context& context) {
  const std::size_t parts_bytes = context.workspace_bytes / 4 * 3;
  const int ranges = ranges_of(product, parts_bytes);
  if (ranges <= 1) return run_batch(product, 1, context);
  const Context rest{context.stream, static_cast<std::byte*>(context.workspace) + parts_bytes,
                     context.workspace_bytes - parts_bytes};
  auto* const parts = static_cast<float*>(context.workspace);
  LibraryProduct range = product;
  range.depth = product.depth / ranges;
  range.result = parts;
  run_batch(range, ranges, rest);

  const std::int64_t done = std::int64_t{ranges} * range.depth;
  range.depth = static_cast<int>(product.depth - done);
  if (range.depth > 0) {
    range.left = static_cast<const float*>(product.left) + done * product.rows;
    range.right = static_cast<const float*>(product.right) + done * product.columns;
    range.result = parts + std::int64_t{ranges} * product.rows * product.columns;
    run_batch(range, 1, rest);
  }
  add_parts(product, parts, ranges + (range.depth > 0 ? 1 : 0), context.stream);
}

}  // namespace nearlight::cuda
