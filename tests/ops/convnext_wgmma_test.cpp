#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <numeric>

#include "core/explanation.hpp"
#include "ops/named_kernels.hpp"
#include "support/devices.hpp"

namespace nearlight::test {
namespace {

using convnext::Gradients;

// Both kinds of block, with few hidden channels where they do not matter.
constexpr BlockShape kNarrowBlock{4, 9, 15, 40, 160};
constexpr BlockShape kWideBlock{4, 9, 15, 136, 160};

double error_of_dx(const BackwardCase& call, const BlockShape& shape, std::size_t sample) {
  const auto sample_of = [&](const Values& all) {
    const auto size = static_cast<std::ptrdiff_t>(all.size() / shape.batch);
    const auto first = all.begin() + size * static_cast<std::ptrdiff_t>(sample);
    return Values(first, first + size);
  };
  return relative_error(sample_of(call.results().x), sample_of(call.expected().x));
}

class Wgmma : public OnGpu {
 protected:
  void SetUp() override {
    OnGpu::SetUp();
    if (IsSkipped() || HasFailure()) return;
    if (std::ranges::count(convnext::variants(Device::cuda(), DType::bf16), "wgmma") == 0)
      GTEST_SKIP() << "needs a Hopper GPU";
  }

  static bool is_narrow(const BlockShape& shape) { return shape.channels <= 128; }

  static NamedKernels kernels_for(const BlockShape& shape, int multiprocessors) {
    return {is_narrow(shape) ? "wgmma narrow" : "wgmma wide", multiprocessors};
  }

  static Storage as_saved(const BlockShape& shape, Storage storage) {
    storage.saves_expanded = !is_narrow(shape);
    return storage;
  }

  static void expect_right(const BlockInputs& inputs, const Storage& storage, int multiprocessors = 2) {
    kernels_for(inputs.shape, multiprocessors).expect_right(inputs, as_saved(inputs.shape, storage));
  }
};

TEST_F(Wgmma, IsRightForEveryTileOfANarrowBlock) {
  for (const DType half : {DType::bf16, DType::f16}) {
    expect_right(random_block({3, 15, 15, 40, 160}), {half, half});
    expect_right(random_block({3, 9, 10, 80, 328}), {half, DType::f32});
    expect_right(random_block({2, 14, 14, 128, 512}), {half, half, 0, false});
  }
}

TEST_F(Wgmma, IsRightForEveryTileOfAWideBlock) {
  for (const DType half : {DType::bf16, DType::f16}) {
    expect_right(random_block({3, 15, 15, 160, 328}), {half, half});
    expect_right(random_block({3, 14, 14, 256, 256}), {half, DType::f32, 0, false});
    expect_right(random_block({3, 8, 16, 320, 136}), {half, DType::f32});
    expect_right(random_block({5, 11, 13, 512, 72}), {half, half});
  }
  expect_right(random_block({1, 12, 12, 704, 256}), {DType::bf16, DType::bf16});
}

TEST_F(Wgmma, IsRightOnAWholeGpuAndOnTinyImages) {
  expect_right(random_block({2, 21, 20, 136, 256}), {DType::bf16, DType::bf16}, 132);
  expect_right(random_block({2, 21, 20, 48, 256}), {DType::bf16, DType::bf16}, 132);
  expect_right(random_block({37, 1, 3, 24, 40}), {DType::bf16, DType::bf16});
}

TEST_F(Wgmma, IsRightForEveryFormOfBlock) {
  for (const BlockShape& shape : {kNarrowBlock, kWideBlock}) {
    BlockInputs inputs = random_block(shape);
    expect_right(with_layer_scale(without_grn(inputs), 0.3), {DType::f16, DType::f32});
    expect_right(with_layer_scale(inputs, 0.3), {DType::bf16, DType::bf16, Storage::kAllNchw});
    inputs.norm = convnext::Norm::rms;
    expect_right(inputs, {DType::bf16, DType::f32, 8});
  }
}

TEST_F(Wgmma, LeavesOutTheFiltersGradients) {
  for (const BlockShape& shape : {kNarrowBlock, kWideBlock}) {
    for (const Gradients wanted : {Gradients::all, Gradients::parameters}) {
      BackwardCase call(Device::cuda(), random_block(shape),
                        as_saved(shape, {DType::bf16, DType::bf16, 0, false}));
      call.want_only(wanted);
      call.leave_out_filter();
      kernels_for(shape, 2).run(call);
      call.expect_right();
    }
  }
}

TEST_F(Wgmma, ComputesEitherGradientAlone) {
  for (const BlockShape& shape : {kNarrowBlock, kWideBlock}) {
    for (const BlockInputs& inputs : {random_block(shape), without_grn(random_block(shape))}) {
      for (const Gradients wanted : {Gradients::input, Gradients::parameters}) {
        BackwardCase call(Device::cuda(), inputs, as_saved(shape, {DType::bf16, DType::bf16, 0, false}));
        call.want_only(wanted);
        kernels_for(shape, 2).run(call);
        call.expect_right();
      }
    }
  }
}

// All samples meet in one running sum there.
TEST_F(Wgmma, GivesEachSampleADxThatIsRightAgainstItsOwnSize) {
  for (const BlockShape& shape : {kNarrowBlock, kWideBlock}) {
    BlockInputs inputs = random_block(shape);
    std::ranges::fill(inputs.sample_scale, 1.0);
    const BackwardCase call(Device::cuda(), inputs, as_saved(shape, {DType::bf16, DType::f32}),
                            Values{1e8, 1e-12, 1, 1e-6});
    kernels_for(shape, 2).run(call);
    for (std::size_t sample = 0; sample < shape.batch; ++sample)
      EXPECT_LE(error_of_dx(call, shape, sample), 8e-3) << sample;
  }
}

TEST_F(Wgmma, KeepsOneSamplesOverflowFromTheOthers) {
  for (const BlockShape& shape : {kNarrowBlock, kWideBlock}) {
    for (const double fault : {7e4, std::numeric_limits<double>::quiet_NaN()}) {
      BackwardCase call(Device::cuda(), random_block(shape), as_saved(shape, {DType::f16, DType::f32}));
      call.set_grad_y(5, fault);
      kernels_for(shape, 2).run(call);
      for (std::size_t sample = 1; sample < shape.batch; ++sample)
        EXPECT_LE(error_of_dx(call, shape, sample), 1e-3) << sample;
      EXPECT_FALSE(std::isfinite(call.results().parameters[kW2][5 * shape.hidden]))
          << "a loss scaler sees it";
    }
  }
}

TEST_F(Wgmma, KeepsAnOverflowOfOneSamplesResponseFromTheOthers) {
  for (const BlockShape& shape : {kNarrowBlock, kWideBlock}) {
    BlockInputs inputs = random_block(shape);
    std::ranges::fill(inputs.sample_scale, 1.0);
    // The first sample lies along the first hidden channel's weights, and the filter passes it on.
    for (std::size_t i = 0; i < inputs.parameters[kWd].size(); ++i)
      inputs.parameters[kWd][i] = i % shape.taps() == shape.taps() / 2 ? 1 : 0;
    for (std::size_t i = 0; i < shape.sample_tokens() * shape.channels; ++i)
      inputs.x[i] = 16 * inputs.parameters[kW1][i % shape.channels];
    inputs.parameters[kGamma][0] = 1024;
    const BackwardCase call(Device::cuda(), inputs, as_saved(shape, {DType::f16, DType::f32}),
                            Values{0x1p-8, 1, 1, 1});
    kernels_for(shape, 2).run(call);
    EXPECT_FALSE(std::isfinite(call.results().parameters[kW2][0])) << "a loss scaler sees it";
    for (std::size_t sample = 1; sample < shape.batch; ++sample)
      EXPECT_LE(error_of_dx(call, shape, sample), 1e-3) << sample;
  }
}

TEST_F(Wgmma, IsRightWhereTheResponseVanishes) {
  for (const BlockShape& shape : {kNarrowBlock, kWideBlock}) {
    BlockInputs inputs = random_block(shape);
    // In a quarter of the first sample's hidden channels κ is 0, or at the edge of rounding to it.
    Values norms = reference_forward(inputs).global_norm;
    norms.resize(shape.hidden);
    const double mean = std::reduce(norms.begin(), norms.end()) / static_cast<double>(shape.hidden);
    for (std::size_t k = 0; k < shape.hidden / 4; ++k)
      inputs.parameters[kGamma][k] = static_cast<float>((k % 4 == 0 ? -1 : -1 - 0x1p-8) * mean / norms[k]);
    expect_right(inputs, {DType::bf16, DType::f32});
  }
}

TEST_F(Wgmma, RepeatsBitForBit) {
  for (const BlockShape& shape : {kNarrowBlock, kWideBlock}) {
    const BackwardCase call(Device::cuda(), random_block(shape), as_saved(shape, {DType::bf16, DType::bf16}));
    call.run("wgmma");
    const BlockGradients first = call.results();
    for (int repeat = 0; repeat < 3; ++repeat) {
      call.run("wgmma");
      const BlockGradients again = call.results();
      EXPECT_TRUE(again.x == first.x && again.parameters == first.parameters);
    }
  }
}

TEST_F(Wgmma, LeavesOtherProblemsToOtherKernels) {
  const auto chosen = [](const BlockInputs& inputs, bool saves_expanded) {
    const BackwardCase call(Device::cuda(), inputs,
                            {.branch = DType::bf16, .saves_expanded = saves_expanded});
    const Explanation explanation;
    call.run({});
    return explanation.choices().at(0);
  };
  EXPECT_EQ(chosen(random_block({1, 2, 2, 128, 512}), false), "wgmma narrow");
  EXPECT_EQ(chosen(random_block({1, 2, 2, 128, 512}), true), "portable");
  EXPECT_EQ(chosen(random_block({64, 8, 16, 136, 8}), true), "wgmma wide");
  EXPECT_EQ(chosen(random_block({63, 8, 16, 136, 8}), true), "cublaslt");
  EXPECT_EQ(chosen(random_block({170, 7, 7, 136, 8}), true), "cublaslt");
  EXPECT_EQ(chosen(random_block({64, 8, 16, 136, 8}, convnext::Gelu::tanh), true), "cublaslt");
}

TEST_F(Wgmma, NeedsZOnlyOfBlocksThatAreNotNarrow) {
  const auto needs = [](int channels, int hidden, const convnext::Options& options) {
    return convnext::needs_expanded(Device::cuda(), DType::bf16, channels, hidden, options);
  };
  EXPECT_FALSE(needs(128, 512, {}));
  EXPECT_TRUE(needs(136, 512, {.variant = "wgmma"}));
  EXPECT_TRUE(needs(128, 520, {.variant = "wgmma"}));
  EXPECT_TRUE(needs(128, 512, {.gelu = convnext::Gelu::tanh, .variant = "wgmma"}));
  EXPECT_TRUE(needs(128, 512, {.variant = "portable"}));
}

}  // namespace
}  // namespace nearlight::test
