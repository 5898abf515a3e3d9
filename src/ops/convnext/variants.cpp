#include "ops/convnext/variants.hpp"

#include <array>

#include "ops/convnext/cpu/backward.hpp"
#include "ops/convnext/cpu/forward.hpp"

namespace nearlight::convnext {
namespace {

constexpr std::array kVariants{
    Variant{.name = "blas",
            .kind = DeviceKind::cpu,
            .computes = [](DType branch) { return branch == DType::f32; },
            .forward = {cpu::forward_workspace_bytes, cpu::forward},
            .backward = {cpu::backward_workspace_bytes, cpu::backward}},
};

}  // namespace

std::span<const Variant> variant_table() { return kVariants; }

}  // namespace nearlight::convnext
