// The Hopper variant's kernels. With few workers, small inputs reach long ranges of tiles.

#include <cuda.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <future>
#include <limits>
#include <optional>

#include "ops/block_case.hpp"
#include "ops/convnext/hopper/backward.hpp"
#include "ops/convnext/hopper/plan.hpp"
#include "ops/convnext/hopper/steps.hpp"
#include "ops/convnext/validate.hpp"
#include "runtime/driver.hpp"
#include "support/devices.hpp"

namespace nearlight::test {
namespace {

namespace hopper = convnext::hopper;
using convnext::Gelu;
using convnext::Precision;

BlockInputs block(std::size_t batch, std::size_t height, std::size_t width, Gelu gelu = Gelu::erf,
                  unsigned seed = 1) {
  return random_block({batch, height, width, hopper::kChannels, hopper::kHidden}, gelu, seed);
}

// Makes each row of W1·wl a multiple of `direction`, plus a twentieth of what it was.
BlockInputs with_rows_along(BlockInputs inputs, const Values& direction) {
  const Values sizes = random_values(hopper::kHidden, std::sqrt(2.0 / hopper::kChannels), 7);
  Values& weights = inputs.parameters[kW1];
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const std::size_t channel = i % hopper::kChannels;
    weights[i] =
        weights[i] / 20 + sizes[i / hopper::kChannels] * direction[channel] / inputs.parameters[kWl][channel];
  }
  return inputs;
}

double depthwise_bias_error(const BackwardCase& call) {
  return relative_error(call.results().parameters[kBd], call.expected().parameters[kBd]);
}

constexpr int kShort = 0;  // in place of a number of workers: the short kernel, where it has a plan

void run_with(const BackwardCase& call, int workers, int short_workers = hopper::kShortWorkers) {
  const ArgumentChecker check("test", "x", call.arguments().x, Pointers::required);
  const convnext::BackwardProblem problem = convnext::check_backward(check, call.arguments(), call.options());
  ASSERT_TRUE(hopper::serves(problem));
  const DeviceProperties& device = properties_of(Device::cuda());
  const Buffer workspace = call.poisoned_workspace(hopper::most_workspace_bytes(problem, device));
  const std::optional<hopper::Plan> short_plan = hopper::plan_short_backward(problem, device, short_workers);
  const bool is_short = workers == kShort && short_plan && hopper::holds_short_backward({});
  const hopper::Plan plan =
      is_short ? *short_plan : hopper::plan_backward(problem, device, std::max(workers, 1));
  hopper::backward_with_plan(problem, plan, {{}, workspace.data(), workspace.bytes()});
  synchronize(Device::cuda());
}

class Hopper : public testing::TestWithParam<Precision> {
 protected:
  void SetUp() override {
    require_device(Device::cuda());
    if (IsSkipped() || HasFailure()) return;
    if (properties_of(Device::cuda()).compute_capability != hopper::kComputeCapability)
      GTEST_SKIP() << "needs a Hopper GPU";
  }

  static BackwardCase case_of(BlockInputs inputs, unsigned nchw = Storage::kAllNchw, double grad_scale = 1) {
    return {Device::cuda(), std::move(inputs), {.nchw = nchw, .precision = GetParam()}, grad_scale};
  }

  static void expect_right(const BackwardCase& call, std::initializer_list<int> counts = {1, 3, 12, kShort}) {
    for (const int workers : counts) {
      SCOPED_TRACE(workers);
      run_with(call, workers);
      call.expect_right();
    }
  }
};

TEST_P(Hopper, IsRightOnStripsAndQuads) {
  expect_right(case_of(block(3, 14, 14, Gelu::tanh)));
  expect_right(case_of(block(9, 2, 14)));
  expect_right(case_of(block(1, 1, 28)));
  expect_right(case_of(block(1, 6, hopper::kWidestStripImage)));
  expect_right(case_of(block(2, 10, 2)), {kShort});
}

// Rows with 2 to 12 pixels of padding. The last case gives each warp several turns.
TEST_P(Hopper, IsRightOnPaddedStrips) {
  for (const std::size_t width : {8U, 12U, 16U, 18U, 20U, 24U, 110U})
    expect_right(case_of(block(3, width > 24 ? 2 : 6, width)), {3});
  expect_right(case_of(block(2, 130, 16)), {12});
}

TEST_P(Hopper, IsRightWithThePortableDepthwiseKernel) {
  expect_right(case_of(block(3, 13, 15), 0));
  expect_right(case_of(block(5, 1, 1, Gelu::tanh), 0));
  expect_right(case_of(block(2, 4, 17)));
  expect_right(case_of(block(2, 4, 19)), {kShort});
}

TEST_P(Hopper, TakesEachImageInEitherLayout) {
  for (unsigned nchw = 0; nchw <= Storage::kAllNchw; ++nchw)
    expect_right(case_of(block(1, 6, 14), nchw), {1, kShort});
}

TEST_P(Hopper, IsRightOverManyTokens) {
  const BackwardCase call = case_of(block(3, 76, 56));
  expect_right(call, {1});
  call.run("hopper");
  call.expect_right();
}

// Ranges of one to four tiles, whose last tile is whole, ends within a step, or within a unit of tokens.
TEST_P(Hopper, IsRightInOneLaunchForEveryLengthOfRange) {
  for (const auto& [height, width] : {std::pair{14U, 14U}, {16U, 16U}, {7U, 20U}}) {
    const BackwardCase call = case_of(block(1, height, width));
    for (const int workers : {1, 2, 3, hopper::kShortWorkers}) {
      SCOPED_TRACE(workers);
      run_with(call, kShort, workers);
      call.expect_right();
    }
  }
}

TEST_P(Hopper, KeepsItsAccuracyAtAnyScale) {
  for (const double scale : {1e-21, 1e-12, 1e12, 1e21})
    expect_right(case_of(block(3, 6, 14), Storage::kAllNchw, scale));
  for (const double scale : {1e-6, 3e3}) {
    BlockInputs inputs = block(2, 6, 14);
    for (double& weight : inputs.parameters[kW1]) weight *= scale;
    for (const Parameter p : {kWl, kBl}) {
      for (double& value : inputs.parameters.at(p)) value /= scale;
    }
    expect_right(case_of(inputs), {2, kShort});
  }
}

TEST_P(Hopper, FollowsSamplesOfVeryDifferentSizes) {
  for (const Values& scales :
       {Values{1e6, 1, 1e-6, 0}, Values{0, 1e-6, 1, 1e6}, Values{3, 1, 9, 1}, Values(4, 0)}) {
    BlockInputs inputs = block(4, 6, 14);
    inputs.sample_scale = scales;
    expect_right(case_of(inputs), {1, 2, kShort});
  }
}

// Rounding dZ to float16 would cost it 2e-4. The dropped sample is flat, so its r is a thousand times the
// others'.
TEST_P(Hopper, KeepsTheDepthwiseBiasFromSummingRoundingErrors) {
  BlockInputs inputs = block(3, 14, 14);
  for (const Parameter p : {kBd, kGamma}) std::ranges::fill(inputs.parameters.at(p), 0.0);
  const auto sample_size = std::ssize(inputs.x) / 3;
  std::fill_n(inputs.x.begin() + sample_size, sample_size, 0.0);
  for (const unsigned nchw : {0U, Storage::kAllNchw}) {
    const BackwardCase call = case_of(inputs, nchw);
    for (const int workers : {1, 2, 12, kShort}) {
      run_with(call, workers);
      EXPECT_LE(depthwise_bias_error(call), 1.2e-4) << workers << " workers";
    }
  }
}

// A quarter of the channels carry the gradient, and a cap taken from another channel would lose their
// correction.
TEST_P(Hopper, CapsEachChannelOfTheDepthwiseBiasByItsOwnSize) {
  constexpr unsigned kDraws = 8;
  double mean_error = 0;
  for (unsigned seed = 1; seed <= kDraws; ++seed) {
    BlockInputs inputs = block(1, 14, 14, Gelu::tanh, seed);
    for (const Parameter p : {kBd, kGamma}) std::ranges::fill(inputs.parameters.at(p), 0.0);
    std::ranges::transform(random_values(hopper::kChannels, 1, seed), inputs.parameters[kWl].begin(),
                           [](double draw) { return draw > 0.67 ? 2 : 0.02; });
    const BackwardCase call = case_of(std::move(inputs));
    run_with(call, 2);
    mean_error += depthwise_bias_error(call) / kDraws;
  }
  EXPECT_LE(mean_error, 1.2e-4);
}

// LayerNorm's step removes what is constant over the channels or lies along x̂, rounding errors included.
TEST_P(Hopper, KeepsTheDepthwiseBiasWhereLayerNormRemovesMostOfTheGradient) {
  const Values ones(hopper::kChannels, 1);
  const Values pattern = random_values(hopper::kChannels, 1, 8);
  BlockInputs patterned = block(2, 6, 14);
  std::ranges::transform(pattern, patterned.parameters[kBd].begin(),
                         [](double value) { return 100 * value; });
  for (const BlockInputs& inputs :
       {with_rows_along(block(2, 6, 14), ones), with_rows_along(block(5, 1, 1), ones),
        with_rows_along(patterned, pattern)}) {
    for (const double scale : {1e-21, 1.0, 1e21}) {
      const BackwardCase call = case_of(inputs, 0, scale);
      for (const int workers : {1, 12}) {
        run_with(call, workers);
        EXPECT_LE(depthwise_bias_error(call), 7e-4) << workers << " workers, dy of " << scale;
      }
    }
  }
}

TEST_P(Hopper, IsRightForADeadHiddenChannelAndInGelusTail) {
  for (const Gelu gelu : {Gelu::erf, Gelu::tanh}) {
    BlockInputs inputs = block(2, 6, 14, gelu);
    for (double& weight : inputs.parameters[kW1]) weight /= 2;
    std::ranges::fill(inputs.parameters[kB1], -3.0);
    std::fill_n(inputs.parameters[kW1].begin(), hopper::kChannels, 0.0);
    inputs.parameters[kB1][0] = 0;
    expect_right(case_of(inputs), {2, kShort});
  }
}

// The thread has no context yet, and the workspace has only the alignment that the interface asks for.
TEST_P(Hopper, CanBeAThreadsFirstUseOfTheGpu) {
  constexpr std::size_t kOffset = 16;
  const BackwardCase call = case_of(block(3, 6, 14));
  call.run("hopper");
  const std::size_t bytes = convnext::backward_workspace_bytes(call.arguments(), call.options());
  const Buffer workspace = call.poisoned_workspace(bytes + kOffset);
  synchronize(Device::cuda());
  std::async(std::launch::async, [&] {
    convnext::backward(call.arguments(), {{}, static_cast<std::byte*>(workspace.data()) + kOffset, bytes},
                       call.options());
  }).get();
  synchronize(Device::cuda());
  call.expect_right();
}

TEST_P(Hopper, LetsALossScalerSeeInfinity) {
  BackwardCase call = case_of(block(2, 6, 14));
  call.set_grad_y(77, std::numeric_limits<double>::infinity());
  for (const int workers : {4, kShort}) {
    run_with(call, workers);
    for (const Values& gradient : call.results().parameters) {
      EXPECT_TRUE(gradient.empty() ||
                  std::ranges::any_of(gradient, [](double value) { return !std::isfinite(value); }));
    }
  }
}

TEST_P(Hopper, RepeatsBitForBit) {
  const BackwardCase call = case_of(block(3, 14, 28));
  for (const int workers : {2, kShort}) {
    run_with(call, workers);
    const BlockGradients first = call.results();
    for (int repeat = 0; repeat < 5; ++repeat) {
      run_with(call, workers);
      const BlockGradients again = call.results();
      EXPECT_TRUE(again.x == first.x && again.parameters == first.parameters);
    }
  }
}

// Each call wants most of the GPU at once, and its blocks wait for each other.
TEST_P(Hopper, RunsFromTwoThreadsOnTwoStreams) {
  on_two_streams(Device::cuda(), [](unsigned seed, const Caller& caller) {
    for (const std::size_t batch : {24, 4}) {
      const BackwardCase call = case_of(block(batch, 2, 14, Gelu::erf, seed));
      call.run("hopper", caller);
      call.expect_right();
    }
  });
}

// Calls a function of the driver, which fails where the driver lacks it.
template <class Function, class... Arguments>
bool drive(const char* name, Arguments... arguments) {
  Function* const function = driver_function<Function>(name);
  return function != nullptr && function(arguments...) == CUDA_SUCCESS;
}

TEST_P(Hopper, TakesTwoLaunchesOnAShareOfTheMultiprocessors) {
  const BackwardCase call = case_of(block(1, 6, 14));
  CUdevResource all{};
  CUdevResource share{};
  unsigned shares = 1;
  CUdevResourceDesc description = nullptr;
  CUgreenCtx context = nullptr;
  CUstream stream = nullptr;
  if (!(drive<decltype(cuDeviceGetDevResource)>("cuDeviceGetDevResource", 0, &all, CU_DEV_RESOURCE_TYPE_SM) &&
        drive<decltype(cuDevSmResourceSplitByCount)>("cuDevSmResourceSplitByCount", &share, &shares, &all,
                                                     nullptr, 0U, 32U) &&
        drive<decltype(cuDevResourceGenerateDesc)>("cuDevResourceGenerateDesc", &description, &share, 1U) &&
        drive<decltype(cuGreenCtxCreate)>("cuGreenCtxCreate", &context, description, 0,
                                          CU_GREEN_CTX_DEFAULT_STREAM) &&
        drive<decltype(cuGreenCtxStreamCreate)>("cuGreenCtxStreamCreate", &stream, context,
                                                CU_STREAM_NON_BLOCKING, 0)))
    GTEST_SKIP() << "needs green contexts";
  EXPECT_FALSE(hopper::holds_short_backward({stream}));
  call.run("hopper", [&](const StreamCall& work) {
    synchronize(Device::cuda());
    work({stream});
    EXPECT_TRUE(drive<decltype(cuStreamSynchronize)>("cuStreamSynchronize", stream));
  });
  call.expect_right();
  EXPECT_TRUE(drive<decltype(cuStreamDestroy)>("cuStreamDestroy_v2", stream));
  EXPECT_TRUE(drive<decltype(cuGreenCtxDestroy)>("cuGreenCtxDestroy", context));
}

INSTANTIATE_TEST_SUITE_P(In, Hopper, testing::Values(Precision::accurate, Precision::fast),
                         [](const auto& given) {
                           return given.param == Precision::fast ? "fast" : "accurate";
                         });

}  // namespace
}  // namespace nearlight::test
