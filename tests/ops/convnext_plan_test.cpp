#include <gtest/gtest.h>

#include <set>

#include "ops/convnext/forward_plan.hpp"
#include "ops/convnext/plan.hpp"
#include "support/gpus.hpp"

namespace nearlight::convnext {
namespace {

using test::gpus;

std::vector<Shape> shapes() {
  return {{1, 1, 1, 8, 8},        {1, 14, 14, 128, 512},    {64, 14, 14, 128, 512},  {1, 56, 56, 128, 512},
          {32, 56, 56, 128, 512}, {320, 56, 56, 128, 512},  {128, 7, 7, 1024, 4096}, {128, 56, 56, 40, 160},
          {1, 449, 7, 96, 384},   {1, 2368, 2368, 96, 384}, {999, 3, 5, 136, 272}};
}

void expect_sound(const TokenSplit& split, const Shape& shape) {
  ASSERT_EQ(split.groups * split.group_tokens, shape.tokens());
  std::set<std::pair<int, int>> pairs;
  std::set<int> meetings;
  for (int chunk = 0; chunk < split.chunks(); ++chunk) {
    const int part = chunk / split.chunks_per_split;
    const int group = chunk / split.group_chunks();
    ASSERT_TRUE(part >= split.first_split_of(group) && part <= split.last_split_of(group));
    pairs.emplace(part, group);
    meetings.insert(TokenSplit::meeting(part, group));
  }
  EXPECT_EQ(pairs.rbegin()->first + 1, split.splits()) << "no split is empty";
  EXPECT_EQ(meetings.size(), pairs.size()) << "no two pairs share their partial sums";
  EXPECT_LT(*meetings.rbegin(), split.meetings());
}

TEST(Plan, SharesOutEveryTokenOnEveryGpu) {
  for (const DeviceProperties& gpu : gpus()) {
    for (const Shape& shape : shapes()) {
      SCOPED_TRACE(gpu.name + " with " + std::to_string(shape.tokens()) + " tokens");
      const BackwardPlan plan = plan_backward(shape, gpu);
      expect_sound(plan.project_split, shape);
      expect_sound(plan.expand_split, shape);
      EXPECT_GE(plan.depthwise_workers, 1);
      EXPECT_LE(plan.depthwise_workers, depthwise_tiles(shape));
    }
  }
}

TEST(Plan, SlicesCoverEachSampleOnce) {
  for (const Shape& shape : shapes()) {
    for (const Products products : {Products::fused, Products::library}) {
      const SampleSlices slices = plan_forward(shape, gpus().front(), products).slices;
      int next_token = 0;
      for (int index = 0; index < shape.batch * slices.per_sample; ++index) {
        const auto [sample, first, end] = slices.at(shape, index);
        ASSERT_TRUE(first == next_token && first < end && (end - 1) / shape.sample_tokens() == sample);
        next_token = end;
      }
      EXPECT_EQ(next_token, shape.tokens());
    }
  }
}

TEST(Plan, KeepsTheWorkspaceWithinItsLimit) {
  for (const DeviceProperties& gpu : gpus()) {
    for (const Shape& shape : shapes()) {
      const auto floats = static_cast<std::size_t>(shape.tokens()) *
                          static_cast<std::size_t>(shape.hidden + 3 * shape.channels);
      EXPECT_LE(workspace_bytes(BackwardProblem{.shape = shape}, plan_backward(shape, gpu)),
                floats * sizeof(float) + (128U << 20U))
          << gpu.name << " with " << shape.tokens() << " tokens";
    }
  }
}

}  // namespace
}  // namespace nearlight::convnext
