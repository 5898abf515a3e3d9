#include <gtest/gtest.h>

#include <array>
#include <set>

#include "ops/convnext/hopper/plan.hpp"
#include "support/gpus.hpp"

namespace nearlight::convnext::hopper {
namespace {

DeviceProperties h100() { return test::gpus()[1]; }

BackwardProblem problem_of(const Shape& shape, Layout layout = Layout::nchw) {
  const Image image{.layout = layout};
  return {.shape = shape, .grad_y = image, .x = image, .normalized = image, .grad_x = image};
}

void expect_sound(const Shape& shape, int resident) {
  const Plan plan = plan_backward(problem_of(shape), h100(), resident);
  EXPECT_LE(plan.workers, resident);
  EXPECT_EQ(plan.worker_of(plan.tiles - 1), plan.workers - 1) << "no worker is idle";
  std::set<std::pair<int, int>> pairs;
  std::set<int> meetings;
  for (int tile = 0; tile < plan.tiles; ++tile) {
    const int worker = plan.worker_of(tile);
    const int sample = plan.sample_of(tile);
    ASSERT_TRUE(worker >= plan.first_worker_of(sample) && worker <= plan.last_worker_of(sample));
    pairs.emplace(worker, sample);
    meetings.insert(TokenSplit::meeting(worker, sample));
  }
  EXPECT_EQ(pairs.rbegin()->second, shape.batch - 1);
  EXPECT_EQ(meetings.size(), pairs.size()) << "no two pairs share their parts of s";
  EXPECT_LE(workspace_bytes(problem_of(shape), plan), most_workspace_bytes(problem_of(shape), h100()));
}

TEST(HopperPlan, SharesOutEveryTile) {
  for (const auto& [batch, side] : {std::pair{1, 2}, {1, 14}, {64, 14}, {3, 56}, {320, 56}, {1, 2368}}) {
    for (const int resident : {1, 7, 30, 33}) expect_sound({batch, side, side, kChannels, kHidden}, resident);
  }
}

TEST(HopperPlan, GivesEachShortWorkerARangeOfOneSample) {
  for (int batch = 1; batch <= kShortWorkers; ++batch) {
    for (int side = 2; side <= 66; side += 2) {
      const BackwardProblem problem = problem_of({batch, side, side, kChannels, kHidden});
      const std::optional<Plan> plan = plan_short_backward(problem, h100());
      const int most_tokens = kShortWorkers / batch * kShortTiles * kTileTokens;
      ASSERT_EQ(plan.has_value(), side * side <= most_tokens);
      if (!plan) continue;
      const int ranges = plan->last_worker_of(0) + 1;
      EXPECT_EQ(plan->workers, batch * ranges);
      EXPECT_LE(plan->workers * kShortSlices, kShortBlocks);
      EXPECT_EQ(ceil_div(side * side, plan->range_tokens), ranges) << "no worker is idle";
      EXPECT_LE(workspace_bytes(problem, *plan), most_workspace_bytes(problem, h100()));
    }
  }
  EXPECT_FALSE(plan_short_backward(problem_of({17, 2, 2, kChannels, kHidden}), h100()));
  EXPECT_FALSE(plan_short_backward(problem_of({1, 2, 2, kChannels, kHidden}, Layout::nhwc), h100()));
}

TEST(HopperPlan, TakesQuadsOnlyOfEvenWidthsAndWhereTheyFit) {
  const auto quads = [](int height, int width) {
    return plan_short_backward(problem_of({2, height, width, kChannels, kHidden}), h100())
        .value_or(Plan{.quads = -1})
        .quads;
  };
  EXPECT_EQ(quads(4, 14), 2 * 4 * 4);
  EXPECT_EQ(quads(4, 15), 0);
  EXPECT_EQ(quads(kShortQuads / 2, 2), kShortQuads);
  EXPECT_EQ(quads(kShortQuads / 2 + 2, 2), 0);
}

TEST(HopperPlan, TakesStripsOnlyOfPlanarImagesThatTheyHalfFill) {
  const auto has_strips = [](int width, Layout layout) {
    return plan_backward(problem_of({2, 4, width, kChannels, kHidden}, layout), h100(), 30).has_strips();
  };
  for (int width = 8; width <= kWidestStripImage; ++width)
    EXPECT_EQ(has_strips(width, Layout::nchw), width % 2 == 0) << width;
  EXPECT_FALSE(has_strips(6, Layout::nchw));
  EXPECT_FALSE(has_strips(kWidestStripImage + 2, Layout::nchw));
  EXPECT_FALSE(has_strips(14, Layout::nhwc));
}

TEST(HopperPlan, ServesOnlyWhatItsLoadsCanReach) {
  alignas(16) const std::array<float, 2> memory{};
  BackwardProblem served = problem_of({2, 14, 14, kChannels, kHidden});
  served.parameters.grn_weight = served.parameters.expand_weight = memory.data();
  const auto serves_with = [&](const auto& change) {
    BackwardProblem problem = served;
    change(problem);
    return serves(problem);
  };
  EXPECT_TRUE(serves(served));
  EXPECT_FALSE(serves_with([&](auto& problem) { problem.parameters.expand_weight = &memory[1]; }));
  EXPECT_FALSE(serves_with([&](auto& problem) { problem.parameters.layer_scale = memory.data(); }));
  EXPECT_FALSE(serves_with([](auto& problem) { problem.parameters.grn_weight = nullptr; }));
  EXPECT_FALSE(serves_with([](auto& problem) { problem.shape.height = 7; }));
  EXPECT_FALSE(serves_with([](auto& problem) { problem.shape.hidden = 256; }));
  EXPECT_FALSE(serves_with([](auto& problem) { problem.dtype = DType::bf16; }));
}

}  // namespace
}  // namespace nearlight::convnext::hopper
