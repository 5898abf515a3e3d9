#include "ops/named_kernels.hpp"
#include "support/devices.hpp"

namespace nearlight::test {
namespace {

using Sliding = OnGpu;

TEST_F(Sliding, IsRightOnWholeStripsAndOnBandsOfRows) {
  for (const int multiprocessors : {1, 132}) {
    const NamedKernels kernels("portable", multiprocessors);
    kernels.expect_right(random_block({5, 17, 15, 104, 16}), {});
    kernels.expect_right(with_layer_scale(random_block({3, 30, 9, 40, 16}), 0.3), {DType::bf16, DType::f32});
    kernels.expect_right(random_block({3, 2, 23, 72, 16}), {DType::f16, DType::f16});
  }
}

TEST_F(Sliding, IsRightWhereABlockHoldsAllChannelsAndWhereItCannot) {
  for (const std::size_t channels : {512U, 552U})
    NamedKernels("portable", 4)
        .expect_right(random_block({2, 8, 8, channels, 16}), {DType::bf16, DType::bf16});
}

TEST_F(Sliding, LeavesAnotherNormToItsOwnKernel) {
  BlockInputs inputs = random_block({2, 8, 9, 96, 16});
  inputs.norm = convnext::Norm::rms;
  NamedKernels("portable", 4).expect_right(inputs, {});
}

TEST_F(Sliding, ComputesEitherGradientAlone) {
  for (const convnext::Gradients wanted : {convnext::Gradients::input, convnext::Gradients::parameters}) {
    BackwardCase call(Device::cuda(), random_block({9, 9, 16, 96, 16}));
    call.want_only(wanted);
    NamedKernels("portable", 1).run(call);
    call.expect_right();
  }
}

}  // namespace
}  // namespace nearlight::test
