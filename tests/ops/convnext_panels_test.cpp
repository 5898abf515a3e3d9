#include <gtest/gtest.h>

#include <cstdint>
#include <random>
#include <vector>

#include "ops/convnext/cpu/panels.hpp"

namespace nearlight::convnext::cpu {
namespace {
namespace panels_test {

/// Small integers, whose sums are exact, with gaps between the rows and at an address of any alignment.
struct Numbers {
  std::vector<float> all;
  Matrix<float> matrix;

  Numbers(std::int64_t rows, std::int64_t columns, std::mt19937& random) {
    const auto offset = static_cast<std::int64_t>(random() % 16);
    const std::int64_t stride = columns + static_cast<std::int64_t>(random() % 3);
    all.resize(static_cast<std::size_t>(offset + (rows - 1) * stride + columns));
    for (float& number : all) number = static_cast<float>(random() % 9) - 4;
    matrix = {all.data() + offset, rows, columns, stride};
  }
};

/// All of `result`'s memory, as the product should leave it.
std::vector<float> expected_of(const PanelProduct& product, const Numbers& result, std::int64_t depth) {
  std::vector<float> expected = result.all;
  for (std::int64_t i = 0; i < product.result.rows; ++i) {
    for (std::int64_t j = 0; j < product.result.columns; ++j) {
      float sum = product.start.data == nullptr ? 0 : product.start.row(i)[j];
      for (std::int64_t d = 0; d < depth; ++d) {
        sum += (product.transposes_left ? product.left.row(d)[i] : product.left.row(i)[d]) *
               (product.transposes_right ? product.right.row(j)[d] : product.right.row(d)[j]);
      }
      expected[static_cast<std::size_t>(product.result.row(i) + j - result.all.data())] = sum;
    }
  }
  return expected;
}

TEST(CpuProducts, AreExactAtAnySizeAndAlignmentOnEitherPath) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto up_to = [&](unsigned most) { return 1 + static_cast<std::int64_t>(random() % most); };
  for (int trial = 0; trial < 180; ++trial) {
    const bool transposes_left = trial % 3 == 1;
    const bool transposes_right = trial % 3 == 2;
    const std::int64_t rows = up_to(14);
    const std::int64_t columns = 8 * up_to(24);
    const std::int64_t depth = transposes_right ? 8 * up_to(70) : up_to(560);
    const Numbers left = transposes_left ? Numbers(depth, rows, random) : Numbers(rows, depth, random);
    const Numbers right =
        transposes_right ? Numbers(columns, depth, random) : Numbers(depth, columns, random);
    const Numbers bias(1, columns, random);
    const Numbers result(rows, columns, random);
    PanelProduct product{left.matrix, right.matrix, result.matrix, transposes_left, transposes_right};
    if (trial / 3 % 3 == 1) product.start = result.matrix;
    if (trial / 3 % 3 == 2) product.start = {bias.matrix.data, rows, columns, 0};
    const std::vector<float> expected = expected_of(product, result, depth);
    if (trial / 9 % 4 == 0 || !multiply_by_panels(product)) multiply_with_blas(product);
    ASSERT_EQ(result.all, expected) << "trial " << trial;
  }
}

}  // namespace panels_test
}  // namespace
}  // namespace nearlight::convnext::cpu
