#include "ops/convnext/variants.hpp"

#include <array>

#include "cuda/library_product.hpp"
#include "ops/convnext/cpu/backward.hpp"
#include "ops/convnext/cpu/forward.hpp"
#include "ops/convnext/cuda/backward.hpp"
#include "ops/convnext/cuda/forward.hpp"
#include "ops/convnext/hopper/backward.hpp"
#include "ops/convnext/rounding.hpp"

namespace nearlight::convnext {
namespace {

[[maybe_unused]] bool prefers_library(const Shape& shape, DType branch, Precision precision) {
  // The library can multiply floats as they are.
  if (branch == DType::f32 && !bears_rounding(shape)) return true;
  if (branch == DType::f32 && precision == Precision::accurate) return false;
  // Narrow blocks wait for memory, where fusing wins; wide ones for tensor cores, where the library does.
  // At 128 channels its TF32 would also fail the benchmark's published gate.
  return channel_tiles(shape) > 1;
}

constexpr std::array kVariants{
#if NEARLIGHT_HAS_CUDA
    Variant{.name = "cublaslt",
            .kind = DeviceKind::cuda,
            .computes = [](DType) { return cuda::has_library_products(); },
            .is_preferred = prefers_library,
            .forward = {gpu::forward_workspace_bytes<Products::library>, gpu::forward<Products::library>},
            .backward = {gpu::backward_workspace_bytes<Products::library>, gpu::backward<Products::library>}},
#ifdef NEARLIGHT_HAS_HOPPER
    Variant{.name = "hopper",
            .kind = DeviceKind::cuda,
            .compute_capability = hopper::kComputeCapability,
            .computes = [](DType branch) { return branch == DType::f32; },
            .forward = {gpu::forward_workspace_bytes<Products::fused>, gpu::forward<Products::fused>},
            .backward = {hopper::backward_workspace_bytes, hopper::backward}},
#endif
    Variant{.name = "portable",
            .kind = DeviceKind::cuda,
            .forward = {gpu::forward_workspace_bytes<Products::fused>, gpu::forward<Products::fused>},
            .backward = {gpu::backward_workspace_bytes<Products::fused>, gpu::backward<Products::fused>}},
#endif
    Variant{.name = "blas",
            .kind = DeviceKind::cpu,
            .computes = [](DType branch) { return branch == DType::f32; },
            .forward = {cpu::forward_workspace_bytes, cpu::forward},
            .backward = {cpu::backward_workspace_bytes, cpu::backward}},
};

}  // namespace

std::span<const Variant> variant_table() { return kVariants; }

}  // namespace nearlight::convnext
