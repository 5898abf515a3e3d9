#include "ops/permute/plan.hpp"

#include <gtest/gtest.h>

#include "permute/strided_case.hpp"

namespace nearlight::permutation {
namespace {

const DeviceProperties kH100{.kind = DeviceKind::cuda, .name = "H100", .multiprocessors = 132};

Layout layout_of(DType dtype, const Dims& shape, const Dims& order) {
  alignas(256) static std::array<std::byte, 256> memory{};
  const test::Strided from = test::permuted(shape, order);
  return simplify(TensorView::row_major(memory.data(), dtype, Device::cuda(), from.shape),
                  {memory.data(), dtype, Device::cuda(), from.shape, from.strides});
}

std::uint32_t run_bytes(const TiledPlan& plan, const TiledPlan::Side& side) {
  return side.period * side.run_axis.extent.value * plan.width;
}

TEST(SmallDivisor, DividesLikeTheOperator) {
  for (const std::uint32_t by : {1U, 2U, 3U, 7U, 20U, 641U, 8191U, 65537U, (1U << 30U) - 1, 1U << 30U}) {
    for (const std::uint32_t number : {0U, 1U, by - 1, by, by + 1, 123456789U, (1U << 31U) - 1}) {
      std::uint32_t quotient = number;
      EXPECT_EQ(SmallDivisor::of(by).split(quotient), number % by);
      EXPECT_EQ(quotient, number / by);
    }
  }
}

TEST(PermutePlan, MergesAxesAndWidensWords) {
  const Layout heads = layout_of(DType::bf16, {4, 1, 512, 8, 16, 8}, {1, 0, 3, 2, 4, 5});
  EXPECT_EQ(heads.width, 16);
  EXPECT_EQ(heads.rank, 4);
  EXPECT_FALSE(should_tile(heads));
  EXPECT_EQ(layout_of(DType::f32, {64, 64, 3}, {0, 1, 2}).rank, 1);
  EXPECT_EQ(layout_of(DType::u8, {64, 64, 6}, {1, 0, 2}).width, 2);
}

TEST(PermutePlan, RunsAreLongOnBothSidesHoweverShortTheAxes) {
  for (const Layout& layout :
       {layout_of(DType::f64, {8192, 8192}, {1, 0}), layout_of(DType::bf16, {128, 256, 56, 56}, {0, 2, 3, 1}),
        layout_of(DType::u8, {64, 1080, 1920, 3}, {0, 3, 1, 2}),
        layout_of(DType::f64, {20, 20, 20, 20, 20, 20}, {5, 4, 3, 2, 1, 0}),
        layout_of(DType::c128, {4, 4, 4, 4, 4, 4, 4, 4, 4, 4}, {9, 8, 7, 6, 5, 4, 3, 2, 1, 0})}) {
    ASSERT_TRUE(should_tile(layout));
    const TiledPlan plan = plan_tiled(layout, kH100);
    EXPECT_GE(run_bytes(plan, plan.source), 256U);
    EXPECT_GE(run_bytes(plan, plan.destination), 256U);
    EXPECT_EQ(plan.halo, 0);
  }
}

TEST(PermutePlan, OddRowsAreCutAtLinesOrElseAtSectors) {
  const TiledPlan floats = plan_tiled(layout_of(DType::f32, {8191, 8193}, {1, 0}), kH100);
  EXPECT_EQ(floats.skew_mask, 127);
  EXPECT_EQ(floats.halo, 31);
  EXPECT_EQ(floats.source.rows, 128 + 31);
  EXPECT_EQ(plan_tiled(layout_of(DType::u8, {8191, 8193}, {1, 0}), kH100).skew_mask, 31);
}

TEST(PermutePlan, OddRowsThatCannotBeCutSoGrowLonger) {
  const TiledPlan plan = plan_tiled(layout_of(DType::f32, {3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3},
                                              {13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0}),
                                    kH100);
  EXPECT_EQ(run_bytes(plan, plan.destination), 243U * 4);
}

TEST(PermutePlan, HalvesCoverTheWhole) {
  const Layout whole = layout_of(DType::u8, {70001, 3}, {1, 0});
  const auto [first, second] = halve(whole);
  EXPECT_EQ(first.words() + second.words(), whole.words());
  EXPECT_EQ(second.to - whole.to, 2 * 70001);
  EXPECT_EQ(second.from - whole.from, 2);
  EXPECT_EQ(second.rank, 1);
}

}  // namespace
}  // namespace nearlight::permutation
