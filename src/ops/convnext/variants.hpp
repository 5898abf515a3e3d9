#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "ops/convnext/problem.hpp"

namespace nearlight::convnext {

/// One direction of a variant. It is called with at least one token and a workspace that is large enough. The
/// size must not depend on pointers, which a query may leave null.
template <class Problem>
struct Pass {
  std::size_t (*workspace_bytes)(const Problem&, const DeviceProperties&);
  void (*run)(const Problem&, const DeviceProperties&, const Context&);
};

/// One way to compute the block.
struct Variant {
  std::string_view name;
  DeviceKind kind;
  int compute_capability = 0;  // if not 0, the only one that it runs on
  bool (*computes)(DType branch) = [](DType) { return true; };
  bool (*is_preferred)(const Shape&, DType branch, Precision) = [](const Shape&, DType, Precision) {
    return true;
  };
  Pass<ForwardProblem> forward;
  Pass<BackwardProblem> backward;

  [[nodiscard]] bool runs(const DeviceProperties& device, DType branch) const {
    return kind == device.kind &&
           (compute_capability == 0 || compute_capability == device.compute_capability) && computes(branch);
  }
};

/// Every variant of this build. Unless the caller names one, the first that fits and is preferred runs.
std::span<const Variant> variant_table();

}  // namespace nearlight::convnext
