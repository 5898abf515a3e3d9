#include <gtest/gtest.h>

#include "ops/convnext/wgmma/plan.hpp"
#include "support/gpus.hpp"

namespace nearlight::convnext::wgmma {
namespace {

std::vector<Shape> odd_and_large_shapes() {
  return {{1, 1, 1, 8, 8},          {128, 56, 56, 128, 512},    {128, 14, 14, 512, 2048},
          {8, 12, 12, 2816, 11264}, {999, 3, 5, 40, 160},       {1, 40000, 40000, 8, 8},
          {1, 2000000000, 1, 8, 8}, {3000000, 12, 12, 192, 768}};
}

TEST(WgmmaPlan, SharesOutEveryTokenAndLeavesNoBlockEmpty) {
  for (const int multiprocessors : {1, 114, 132}) {
    for (const Shape& shape : odd_and_large_shapes()) {
      SCOPED_TRACE(std::to_string(shape.tokens()) + " tokens on " + std::to_string(multiprocessors));
      const WeightSplits splits = WeightSplits::of(shape, multiprocessors);
      EXPECT_EQ(splits.slices.tokens % kGroupTokens, 0);
      EXPECT_EQ(splits.slices.per_sample,
                ceil_div(std::int64_t{shape.sample_tokens()}, splits.slices.tokens));
      EXPECT_EQ(splits.count, ceil_div(shape.batch * splits.slices.per_sample, splits.slices_per_split));
      EXPECT_LE(splits.slices_per_split, kMostSlicesPerSplit);

      const NarrowRuns runs = NarrowRuns::of(shape, 3, multiprocessors);
      EXPECT_EQ(runs.blocks, ceil_div(shape.batch * runs.tiles_per_sample, 3 * runs.rounds));
      EXPECT_LE(runs.blocks, multiprocessors);
    }
  }
}

TEST(SlidingPlan, CoversEveryRowAndFitsEveryGpu) {
  for (const DeviceProperties& gpu : test::gpus()) {
    for (const Shape& shape : odd_and_large_shapes()) {
      SCOPED_TRACE(gpu.name + " with " + std::to_string(shape.tokens()) + " tokens");
      if (!suits_strips(shape)) continue;
      const SlidingNorm forward = SlidingNorm::plan({.shape = shape}, gpu);
      const SlidingGradient backward = SlidingGradient::plan({.shape = shape}, gpu);
      EXPECT_LE(forward.shared_bytes, gpu.shared_bytes_per_block);
      EXPECT_GE(backward.workers, 1);
      for (const Strips& strips : {forward.strips, backward.strips}) {
        const Strips::Strip last = strips.at(strips.count(shape) - 1);
        EXPECT_EQ(last.sample, shape.batch - 1);
        EXPECT_LT(last.top, last.bottom);
        EXPECT_EQ(last.bottom, shape.height);
        EXPECT_GE(last.left + kStripWidth, shape.width);
      }
    }
  }
}

}  // namespace
}  // namespace nearlight::convnext::wgmma
