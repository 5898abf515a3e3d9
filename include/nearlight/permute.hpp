// Copies between layouts, for any rank. They run on the stream, need no workspace, and neither allocate
// device memory nor wait. For elements of a size that no dtype has, add a last axis of bytes: it costs
// nothing.
#pragma once

#include <string>

#include "nearlight/tensor.hpp"

namespace nearlight {

struct CopyOptions {
  /// Empty for the best. On a GPU, "direct" forces that kernel, and "tiled" the other wherever it applies.
  std::string variant{};
};

/// to[i] = from[i] at every index i. Both have one shape, dtype and device. Strides may be negative, and
/// those of `from` zero. No two elements of `to` may share memory, with each other or with those of `from`.
void strided_copy(const TensorView& to, const TensorView& from, StreamView stream = {},
                  const CopyOptions& options = {});

/// The same, with axis `order[i]` of `from` as axis `i` of `to`.
void permute(const TensorView& to, const TensorView& from, const Dims& order, StreamView stream = {},
             const CopyOptions& options = {});

}  // namespace nearlight
