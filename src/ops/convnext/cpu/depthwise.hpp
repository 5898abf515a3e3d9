#pragma once

#include <cstdint>

#include "ops/convnext/cpu/range.hpp"
#include "ops/convnext/problem.hpp"

namespace nearlight::convnext::cpu {

/// What the depthwise stage sums for a channel: the filter's 49 taps, then du, then G.
inline constexpr int kSumOfDu = kFilterTaps;
inline constexpr int kSumOfBranch = kFilterTaps + 1;
inline constexpr int kDepthwiseSums = kFilterTaps + 2;

/// The floats that a job needs for its patches.
inline constexpr std::int64_t kDepthwiseTileFloats = 32768;

struct DepthwiseJob {
  float* tokens;              ///< u or du: NHWC, starting at `first_sample`
  std::int64_t first_sample;  ///< of the batch
  Range image_rows;           ///< counted through the samples from `first_sample` on
  Range channels;             ///< starts and ends at multiples of 8
  double* sums;               ///< [kDepthwiseSums, C]; the backward pass adds to them
  float* tile;
};

/// Writes u = depthwise7x7(x, Wd) + bd for the job's part of the images.
void depthwise_forward(const ForwardProblem& problem, const DepthwiseJob& job);

/// Writes dx = dy + depthwise7x7(du, flipped Wd) for the job's part of the images, and adds to its sums.
void depthwise_backward(const BackwardProblem& problem, const DepthwiseJob& job);

}  // namespace nearlight::convnext::cpu
