#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>

#include "core/explanation.hpp"
#include "ops/block_case.hpp"
#include "support/devices.hpp"

namespace nearlight::test {
namespace {

using convnext::Gelu;
using convnext::Precision;

void expect_right_on(Device device, const BlockInputs& inputs, const Storage& storage,
                     double grad_scale = 1) {
  const BackwardCase call(device, inputs, storage, grad_scale);
  for (const std::string& variant : convnext::variants(device, storage.branch)) {
    SCOPED_TRACE(variant);
    call.run(variant);
    call.expect_right();
  }
}

class Backward : public OnEveryDevice {
 protected:
  static void expect_right(const BlockInputs& inputs, const Storage& storage = {}, double grad_scale = 1) {
    expect_right_on(device(), inputs, storage, grad_scale);
  }
};

TEST_P(Backward, IsRightAtTheTunedWidth) {
  expect_right(random_block({3, 14, 14, 128, 512}, Gelu::tanh), {.nchw = Storage::kAllNchw});
  expect_right(random_block({1, 17, 15, 128, 512}, Gelu::erf));
}

TEST_P(Backward, TakesEachImageInEitherLayout) {
  for (unsigned nchw = 0; nchw <= Storage::kAllNchw; ++nchw)
    expect_right(random_block({2, 15, 17, 24, 48}), {.nchw = nchw});
}

TEST_P(Backward, IsRightOnTinyAndThinImages) {
  for (const BlockShape shape :
       {BlockShape{5, 1, 1, 32, 64}, {1, 3, 5, 40, 160}, {1, 449, 7, 16, 32}, {2, 2, 61, 16, 64}}) {
    expect_right(random_block(shape));
    expect_right(random_block(shape, Gelu::tanh), {.nchw = Storage::kAllNchw});
  }
}

TEST_P(Backward, IsRightForWideBlocks) {
  expect_right(random_block({2, 5, 5, 136, 272}));
  expect_right(random_block({1, 3, 4, 264, 2056}), {.nchw = Storage::kAllNchw});
  expect_right(random_block({1, 3, 4, 2072, 136}));
}

TEST_P(Backward, IsRightOnRandomShapes) {
  std::mt19937 generator(5);  // NOLINT(bugprone-random-generator-seed): a test must repeat
  const auto pick = [&](std::size_t least, std::size_t most) {
    return least + generator() % (most - least + 1);
  };
  for (unsigned trial = 0; trial < 12; ++trial) {
    const BlockShape shape{pick(1, 4), pick(1, 18), pick(1, 18), 8 * pick(3, 18), 8 * pick(3, 20)};
    expect_right(random_block(shape, trial % 2 == 0 ? Gelu::erf : Gelu::tanh, trial),
                 {.nchw = static_cast<unsigned>(pick(0, 15))});
  }
}

TEST_P(Backward, IsRightWithLayerScaleAndWithoutGrn) {
  const BlockInputs inputs = random_block({3, 9, 16, 40, 160});
  expect_right(without_grn(inputs), {.drop_path = false});
  expect_right(with_layer_scale(inputs, 0.3));
  expect_right(with_layer_scale(without_grn(inputs), 1e-6), {.nchw = Storage::kAllNchw});
  BlockInputs switched_off = inputs;
  switched_off.parameters[kLambda].assign(inputs.shape.channels, 0);
  expect_right(switched_off);
}

TEST_P(Backward, KeepsItsAccuracyAtAnyScaleOfDy) {
  for (const double scale : {1e-12, 1e12})
    expect_right(random_block({2, 9, 11, 128, 512}, Gelu::tanh), {}, scale);
}

TEST_P(Backward, StaysWithinTheFastLimitAtAnyScaleOfDy) {
  for (const double scale : {1.0, 1e-12, 1e12}) {
    expect_right(random_block({3, 14, 14, 128, 512}, Gelu::tanh),
                 {.nchw = Storage::kAllNchw, .precision = Precision::fast}, scale);
    expect_right(random_block({2, 9, 11, 128, 512}), {.precision = Precision::fast}, scale);
    expect_right(random_block({2, 7, 7, 256, 1024}), {.precision = Precision::fast}, scale);
  }
}

TEST_P(Backward, StaysWithinTheFastLimitWhereLongSumsAreSharedOut) {
  for (const BlockShape shape : {BlockShape{2, 16, 16, 136, 72}, {5, 13, 13, 136, 144}})
    expect_right(random_block(shape), {.precision = Precision::fast});
}

TEST_P(Backward, IsRightOnManyTilesWithoutGrn) {
  expect_right(with_layer_scale(without_grn(random_block({5, 30, 31, 16, 264})), 0.3));
}

TEST_P(Backward, StaysWithinTheFastLimitForNarrowBlocks) {
  expect_right(with_layer_scale(random_block({3, 9, 16, 40, 160}), 0.3), {.precision = Precision::fast});
  for (unsigned seed = 1; seed <= 20; ++seed)
    expect_right(random_block({2, 5, 7, 8, 32}, Gelu::erf, seed), {.precision = Precision::fast});
}

TEST_P(Backward, GivesFiniteGradientsForADeadHiddenChannel) {
  BlockInputs inputs = random_block({2, 6, 6, 32, 64});
  std::fill_n(inputs.parameters[kW1].begin(), inputs.shape.channels, 0.0);
  inputs.parameters[kB1][0] = 0;
  expect_right(inputs);
}

// Their norms run from 1e-5 down through float32's subnormal numbers to zero.
TEST_P(Backward, IsRightForHiddenChannelsDeepInGelusTail) {
  constexpr std::size_t kDying = 100;
  for (const Gelu gelu : {Gelu::erf, Gelu::tanh}) {
    BlockInputs inputs = random_block({2, 2, 14, 128, 512}, gelu);
    std::fill_n(inputs.parameters[kW1].begin(), kDying * inputs.shape.channels, 0.0);
    for (std::size_t k = 0; k < kDying; ++k) inputs.parameters[kB1][k] = -5 - static_cast<double>(k) / 8;
    for (const Precision precision : {Precision::accurate, Precision::fast}) {
      for (const double scale : {1e-21, 1.0, 1e21}) {
        SCOPED_TRACE(scale);
        expect_right(inputs, {.precision = precision}, scale);
      }
    }
  }
}

TEST_P(Backward, PassesDyThroughWhenEverySampleIsDropped) {
  BlockInputs inputs = random_block({2, 6, 6, 32, 64});
  std::ranges::fill(inputs.sample_scale, 0.0);
  expect_right(inputs);
}

TEST_P(Backward, GivesZerosWithoutTokens) {
  expect_right(random_block({0, 6, 6, 32, 64}));
  expect_right(random_block({2, 0, 6, 32, 64}));
}

TEST_P(Backward, LetsALossScalerSeeInfinity) {
  BackwardCase call(device(), random_block({2, 6, 6, 32, 64}));
  call.set_grad_y(77, std::numeric_limits<double>::infinity());
  call.run();
  const BlockGradients results = call.results();
  for (const Values& gradient : results.parameters) {
    EXPECT_TRUE(gradient.empty() ||
                std::ranges::any_of(gradient, [](double value) { return !std::isfinite(value); }));
  }
}

TEST_P(Backward, RepeatsBitForBit) {
  const BackwardCase call(device(), random_block({4, 15, 15, 64, 256}));
  call.run();
  const BlockGradients first = call.results();
  for (int repeat = 0; repeat < 5; ++repeat) {
    call.run();
    const BlockGradients again = call.results();
    EXPECT_TRUE(again.x == first.x && again.parameters == first.parameters);
  }
}

TEST_P(Backward, RunsFromTwoThreadsOnTwoStreams) {
  on_two_streams(device(), [](unsigned seed, const Caller& caller) {
    const BackwardCase call(device(), random_block({2, 9, 14, 128, 512}, Gelu::erf, seed));
    for (const std::string& variant : convnext::variants(device(), DType::f32)) {
      SCOPED_TRACE(variant);
      call.run(variant, caller);
      call.expect_right();
    }
  });
}

// There GELU is tiny, so its error must be small beside its own size.
TEST_P(Backward, IsRightWhereAllOfZIsDeepInGelusTail) {
  for (const Gelu gelu : {Gelu::erf, Gelu::tanh}) {
    for (const double bias : {-3.0, -4.0}) {
      BlockInputs inputs = random_block({2, 6, 14, 128, 512}, gelu);
      for (double& weight : inputs.parameters[kW1]) weight /= 4;
      std::ranges::fill(inputs.parameters[kB1], bias);
      expect_right(inputs);
    }
  }
}

NEARLIGHT_ON_EVERY_DEVICE(Backward);

using BackwardOnGpu = OnGpu;

TEST_F(BackwardOnGpu, IsRightIn16BitTypes) {
  for (const DType branch : {DType::bf16, DType::f16}) {
    for (const Storage storage : {Storage{branch, branch, 0, false},
                                  {branch, branch, 0},
                                  {branch, DType::f32, 0},
                                  {branch, branch, Storage::kAllNchw}}) {
      for (const BlockShape shape : {BlockShape{3, 15, 9, 40, 160}, {2, 7, 7, 192, 384}}) {
        expect_right_on(Device::cuda(), random_block(shape), storage);
      }
    }
  }
}

// Trained blocks keep most of Z in GELU's negative tail, where an approximation shows most.
TEST_F(BackwardOnGpu, IsRightInGelusTail) {
  BlockInputs inputs = random_block({2, 14, 14, 48, 192});
  for (double& weight : inputs.parameters[kW1]) weight /= 2;
  std::ranges::fill(inputs.parameters[kB1], -3.0);
  expect_right_on(Device::cuda(), inputs, {DType::bf16, DType::bf16});
  expect_right_on(Device::cuda(), inputs, {});
}

TEST_F(BackwardOnGpu, GivesAWideBlockToTheLibraryInTf32OnlyWhenFast) {
  const Device gpu = Device::cuda();
  if (std::ranges::count(convnext::variants(gpu, DType::f32), "cublaslt") == 0) return give_up("cuBLASLt");
  const auto grad_x = [&](Precision precision, const std::string& variant) {
    const BackwardCase call(gpu, random_block({2, 7, 7, 256, 1024}), {.precision = precision});
    call.run(variant);
    return call.results().x;
  };
  const Values in_tf32 = grad_x(Precision::fast, "cublaslt");
  EXPECT_TRUE(grad_x(Precision::fast, {}) == in_tf32);
  EXPECT_GT(relative_error(in_tf32, grad_x(Precision::accurate, "cublaslt")), 1e-5);
  EXPECT_TRUE(grad_x(Precision::accurate, {}) == grad_x(Precision::accurate, "portable"));
}

TEST_F(BackwardOnGpu, RunsTheFirstKernelsThatServeTheProblem) {
  const auto chosen = [](const BlockInputs& inputs, const Storage& storage, const std::string& variant) {
    const BackwardCase call(Device::cuda(), inputs, storage);
    const Explanation explanation;
    call.run(variant);
    call.expect_right();
    return explanation.choices().at(0);
  };
  const BlockInputs narrow = random_block({1, 2, 2, 64, 128});
  const BlockInputs tuned = random_block({1, 2, 2, 128, 512});
  EXPECT_EQ(chosen(narrow, {}, {}), "cublaslt");
  EXPECT_EQ(chosen(narrow, {}, "portable"), "portable floats");
  EXPECT_EQ(chosen(tuned, {DType::bf16}, {}), "portable");
  EXPECT_EQ(chosen(tuned, {}, "portable"), "portable");
  if (std::ranges::count(convnext::variants(Device::cuda(), DType::f32), "hopper") == 0) return;
  EXPECT_EQ(chosen(tuned, {}, {}), "hopper");
  EXPECT_EQ(chosen(without_grn(tuned), {}, "hopper"), "portable");
  EXPECT_EQ(chosen(narrow, {}, "hopper"), "portable floats");
}

TEST_F(BackwardOnGpu, KeepsATinyLayerScaleFromUnderflowing) {
  const BlockInputs inputs = with_layer_scale(random_block({3, 7, 9, 48, 192}, Gelu::tanh), 1e-6);
  expect_right_on(Device::cuda(), inputs, {DType::f16, DType::f32});
  expect_right_on(Device::cuda(), without_grn(inputs), {DType::f16, DType::f16});
}

}  // namespace
}  // namespace nearlight::test
