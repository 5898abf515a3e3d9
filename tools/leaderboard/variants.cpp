// Takes the place of the library's table, so that a packed solution needs no BLAS and no forward pass.
#include "ops/convnext/variants.hpp"

#include <array>

#include "ops/convnext/cuda/backward.hpp"
#include "ops/convnext/hopper/backward.hpp"

namespace nearlight::convnext {

std::span<const Variant> variant_table() {
  static constexpr std::array kVariants{
#ifdef NEARLIGHT_HAS_HOPPER
      Variant{.name = "hopper",
              .kind = DeviceKind::cuda,
              .compute_capability = hopper::kComputeCapability,
              .forward = {},
              .backward = {hopper::backward_workspace_bytes, hopper::backward}},
#endif
      Variant{.name = "portable",
              .kind = DeviceKind::cuda,
              .forward = {},
              .backward = {gpu::backward_workspace_bytes<Products::fused>, gpu::backward<Products::fused>}}};
  return kVariants;
}

}  // namespace nearlight::convnext
