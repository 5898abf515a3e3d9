#include <gtest/gtest.h>

#include <numeric>

#include "ops/block_case.hpp"

namespace nearlight::test {
namespace {

TEST(Rounding, IsToTheNearestEven) {
  EXPECT_EQ(rounded({0, -1.0 / 3, 2049, 2051, 0x1.8p-24, 65504}, DType::f16),
            (Values{0, -0x1.554p-2, 2048, 2052, 0x1p-23, 65504}));
  EXPECT_EQ(rounded({-1.0 / 3, 257, 259}, DType::bf16), (Values{-0x1.56p-2, 256, 260}));
}

TEST(BlockReference, AgreesWithFiniteDifferences) {
  for (const convnext::Gelu gelu : {convnext::Gelu::erf, convnext::Gelu::tanh}) {
    BlockInputs in = with_layer_scale(random_block({3, 4, 5, 8, 16}, gelu), 0.5);
    if (gelu == convnext::Gelu::tanh) in = without_grn(in);
    const Values grad_y = random_values(in.x.size(), 1, 2);
    const BlockGradients gradients = reference_backward(in, reference_forward(in), grad_y);
    const auto loss = [&] {
      return std::inner_product(grad_y.begin(), grad_y.end(), reference_forward(in).y.begin(), 0.0);
    };
    const auto differences = [&](Values& values) {
      constexpr double kStep = 1e-5;
      Values slopes;
      for (double& value : values) {
        const double original = value;
        value = original + kStep;
        const double above = loss();
        value = original - kStep;
        slopes.push_back((above - loss()) / (2 * kStep));
        value = original;
      }
      return slopes;
    };
    EXPECT_LT(relative_error(gradients.x, differences(in.x)), 1e-7);
    for (std::size_t p = 0; p < kParameterCount; ++p) {
      EXPECT_LT(relative_error(gradients.parameters.at(p), differences(in.parameters.at(p))), 1e-7)
          << kParameterNames.at(p);
    }
  }
}

}  // namespace
}  // namespace nearlight::test
