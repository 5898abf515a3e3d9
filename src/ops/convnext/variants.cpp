#include "ops/convnext/variants.hpp"

#include <array>

#include "cuda/library_product.hpp"
#include "ops/convnext/cpu/backward.hpp"
#include "ops/convnext/cpu/forward.hpp"
#include "ops/convnext/hopper/backward.hpp"
#include "ops/convnext/portable/backward.hpp"
#include "ops/convnext/portable/forward.hpp"
#include "ops/convnext/rounding.hpp"
#include "ops/convnext/wgmma/passes.hpp"

namespace nearlight::convnext {
namespace {

[[maybe_unused]] bool prefers_library(const Shape& shape, DType branch, Precision precision) {
  if (branch == DType::f32 && !bears_rounding(shape)) {
    // The library can multiply floats as they are. Split operands are quicker, and fine enough for `fast`.
    return precision == Precision::accurate;
  }
  if (branch == DType::f32 && precision == Precision::accurate) return false;
  // Narrow blocks wait for memory, where fusing wins; wide ones for tensor cores, where the library does.
  // At 128 channels its TF32 would also fail the benchmark's published gate.
  return channel_tiles(shape) > 1;
}

constexpr std::array kTable{
#if NEARLIGHT_HAS_CUDA
#ifdef NEARLIGHT_HAS_WGMMA
    wgmma::kNarrowKernels,
    wgmma::kWideKernels,
#endif
    Kernels{.name = "cublaslt",
            .variant = "cublaslt",
            .stands_in_for = "wgmma",
            .computes = [](DType) { return cuda::has_library_products(); },
            .is_preferred = prefers_library,
            .forward = gpu::kForward<Products::library>,
            .backward = gpu::kBackward<Products::library>},
#ifdef NEARLIGHT_HAS_HOPPER
    hopper::kKernels,
#endif
    Kernels{.name = "portable floats",
            .variant = "portable",
            .stands_in_for = "hopper",
            .forward = gpu::kForward<Products::floats>,
            .backward = gpu::kBackward<Products::floats>},
    Kernels{.name = "portable",
            .variant = "portable",
            .stands_in_for = "hopper",
            .forward = gpu::kForward<Products::fused>,
            .backward = gpu::kBackward<Products::fused>},
#endif
    Kernels{.name = "blas",
            .variant = "blas",
            .kind = DeviceKind::cpu,
            .computes = [](DType branch) { return branch == DType::f32; },
            .forward = {.workspace_bytes = cpu::forward_workspace_bytes, .run = cpu::forward},
            .backward = {.workspace_bytes = cpu::backward_workspace_bytes, .run = cpu::backward}},
};

}  // namespace

std::span<const Kernels> kernel_table() { return kTable; }

}  // namespace nearlight::convnext
