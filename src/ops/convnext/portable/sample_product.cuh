// The forward pass's products. A block takes up to 128 tokens. They are of one sample, since GRN works by
// sample, unless the plan spans samples.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/row_product.cuh"
#include "ops/convnext/portable/forward_steps.hpp"

namespace nearlight::convnext::gpu {

inline constexpr cuda::RowProductConfig kSampleProductConfig{.warp_rows = 16,
                                                             .warps_down = kForwardRows / 16,
                                                             .stages = 3,
                                                             .resident_blocks = 2,
                                                             .has_prologue = true};

template <class T>
using SampleProduct = cuda::RowProduct<T, kSampleProductConfig>;

struct SampleBlock {
  int index;  // of the slice
  int first_column;
  int first_token;
  int end_token;

  __device__ SampleBlock(const ForwardCall& call, int block, int columns)
      : index(block / ceil_div(columns, kProductColumns)),
        first_column(block % ceil_div(columns, kProductColumns) * kProductColumns) {
    const Shape& shape = call.problem.shape;
    if (call.plan.spans_samples) {
      first_token = index * kForwardRows;
      end_token = first_token + min(kForwardRows, shape.tokens() - first_token);
    } else {
      const SampleSlices::Slice slice = call.plan.slices.at(shape, index);
      first_token = slice.first_token;
      end_token = slice.end_token;
    }
  }
};

template <class T>
cuda::Launch sample_product_launch(const char* name, const ForwardCall& call, int columns,
                                   StreamView stream) {
  const Shape& shape = call.problem.shape;
  const std::int64_t slices = call.plan.spans_samples
                                  ? ceil_div(shape.tokens(), kForwardRows)
                                  : std::int64_t{shape.batch} * call.plan.slices.per_sample;
  return {name, stream, slices * ceil_div(columns, kProductColumns), SampleProduct<T>::kThreads,
          sizeof(typename SampleProduct<T>::SharedStorage)};
}

}  // namespace nearlight::convnext::gpu
