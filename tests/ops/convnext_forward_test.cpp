#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "nearlight/error.hpp"
#include "ops/block_case.hpp"
#include "support/devices.hpp"

namespace nearlight::test {
namespace {

using convnext::Gelu;

void expect_forward_right_on(Device device, const BlockInputs& inputs, const Storage& storage = {}) {
  const ForwardCase call(device, inputs, storage);
  for (const std::string& variant : convnext::variants(device, storage.branch)) {
    for (const bool training : {true, false}) {
      SCOPED_TRACE(variant + (training ? ", training" : ", inference"));
      call.run(variant, training);
      call.expect_right(training);
    }
  }
}

using Forward = OnEveryDevice;

TEST_P(Forward, IsRightAtEveryKindOfShape) {
  for (const BlockShape shape : {BlockShape{3, 14, 14, 128, 512},
                                 {2, 17, 30, 40, 80},
                                 {5, 1, 1, 32, 64},
                                 {1, 3, 5, 8, 8},
                                 {1, 449, 7, 16, 32},
                                 {2, 5, 5, 264, 1064},
                                 {1, 3, 4, 2072, 136}}) {
    expect_forward_right_on(device(), random_block(shape));
  }
  expect_forward_right_on(device(), random_block({2, 9, 11, 96, 384}, Gelu::tanh), {.drop_path = false});
}

TEST_P(Forward, StaysWithinTheFastLimit) {
  for (const BlockShape shape : {BlockShape{3, 14, 14, 128, 512}, {2, 7, 7, 256, 1024}, {3, 9, 16, 40, 160}})
    expect_forward_right_on(device(), random_block(shape), {.precision = convnext::Precision::fast});
}

TEST_P(Forward, IsRightOnManyTilesWithoutGrn) {
  expect_forward_right_on(device(), with_layer_scale(without_grn(random_block({5, 30, 31, 16, 40})), 0.3));
}

TEST_P(Forward, TakesXAndYInEitherLayout) {
  for (const unsigned nchw : {1U, 8U, 9U})
    expect_forward_right_on(device(), random_block({2, 15, 17, 24, 48}), {.nchw = nchw});
}

TEST_P(Forward, IsRightWithLayerScaleAndWithoutGrn) {
  const BlockInputs inputs = random_block({3, 9, 16, 40, 160});
  expect_forward_right_on(device(), with_layer_scale(inputs, 0.3));
  expect_forward_right_on(device(), with_layer_scale(without_grn(inputs), 0.3));
}

TEST_P(Forward, NormalisesChannelsWithALargeCommonOffset) {
  BlockInputs inputs = random_block({2, 6, 6, 64, 128});
  for (double& bias : inputs.parameters[kBd]) bias = static_cast<float>(bias + 16);
  expect_forward_right_on(device(), inputs);
}

TEST_P(Forward, GivesZeroNormsWithoutTokens) {
  expect_forward_right_on(device(), random_block({0, 6, 6, 32, 64}));
  expect_forward_right_on(device(), random_block({2, 0, 6, 32, 64}));
}

TEST_P(Forward, RepeatsBitForBit) {
  const ForwardCase call(device(), random_block({4, 15, 15, 64, 256}));
  call.run({}, true);
  const Values first = call.y();
  for (int repeat = 0; repeat < 5; ++repeat) {
    call.run({}, repeat % 2 == 0);
    EXPECT_TRUE(call.y() == first);
  }
}

TEST_P(Forward, RunsFromTwoThreadsOnTwoStreams) {
  on_two_streams(device(), [](unsigned seed, const Caller& caller) {
    const ForwardCase call(device(), random_block({2, 9, 14, 128, 512}, Gelu::erf, seed));
    for (const std::string& variant : convnext::variants(device(), DType::f32)) {
      SCOPED_TRACE(variant);
      call.run(variant, true, caller);
      call.expect_right(true);
    }
  });
}

TEST_P(Forward, NamesWhatItCannotTake) {
  const ForwardCase call(device(), random_block({2, 3, 5, 16, 32}));
  const auto expect_refused = [](const convnext::ForwardArguments& arguments, const std::string& message) {
    EXPECT_THAT([&] { convnext::forward(arguments, {}); },
                testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr(message)));
  };
  convnext::ForwardArguments arguments = call.arguments(true);
  convnext::Saved saved = arguments.saved.value_or(convnext::Saved{});
  saved.normalized.strides = row_major_strides(saved.normalized.shape);
  arguments.saved = saved;
  expect_refused(arguments, "saved.normalized must be in NHWC order");
  arguments.branch_dtype = DType::f64;
  expect_refused(arguments, "branch_dtype must be float32");
}

NEARLIGHT_ON_EVERY_DEVICE(Forward);

using ForwardOnGpu = OnGpu;

TEST_F(ForwardOnGpu, IsRightIn16BitTypes) {
  for (const DType branch : {DType::bf16, DType::f16}) {
    for (const Storage storage : {Storage{branch, branch, 0, false},
                                  {branch, DType::f32, 0, false},
                                  {branch, branch, 0},
                                  {branch, DType::f32, Storage::kAllNchw},
                                  {branch, branch, Storage::kAllNchw}}) {
      expect_forward_right_on(Device::cuda(), random_block({3, 15, 9, 40, 160}, Gelu::tanh), storage);
      expect_forward_right_on(Device::cuda(), random_block({6, 7, 7, 192, 384}), storage);
    }
    expect_forward_right_on(Device::cuda(),
                            with_layer_scale(without_grn(random_block({3, 7, 7, 48, 192})), 0.5),
                            {branch, DType::f32});
  }
}

}  // namespace
}  // namespace nearlight::test
