// Other filters and norms, masks, and calls that want only some gradients.
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "ops/block_case.hpp"
#include "ops/convnext/filter_tiling.hpp"
#include "support/devices.hpp"

namespace nearlight::test {
namespace {

using convnext::Gradients;
using convnext::Norm;

constexpr Taps kOneTap{.count = 1, .dilation = 1, .padding = 0};
constexpr Taps kCausal{.count = 7, .dilation = 1, .padding = 6};
constexpr Taps kDilated{.count = 7, .dilation = 2, .padding = 6};
constexpr Taps kLongest{.count = 9, .dilation = 1, .padding = 4};

BlockInputs with_norm(BlockInputs inputs, Norm norm) {
  inputs.norm = norm;
  // The norms differ in what they make of a mean.
  for (double& bias : inputs.parameters[kBd]) bias = static_cast<float>(bias + 1);
  return inputs;
}

// Scatters each sample's tokens over a picture.
BlockInputs with_mask(BlockInputs inputs, std::size_t height, std::size_t width) {
  std::mt19937 generator(3);  // NOLINT(bugprone-random-generator-seed): a test must repeat
  std::vector<std::int32_t> picture(inputs.shape.sample_tokens());
  std::iota(picture.begin(), picture.end(), 0);
  picture.resize(height * width, -1);
  inputs.mask_width = width;
  for (std::size_t sample = 0; sample < inputs.shape.batch; ++sample) {
    std::ranges::shuffle(picture, generator);
    inputs.pixel_tokens.insert(inputs.pixel_tokens.end(), picture.begin(), picture.end());
  }
  return inputs;
}

class Forms : public OnEveryDevice {
 protected:
  static void expect_gradients(const BlockInputs& inputs, const Storage& storage, Gradients wanted,
                               bool with_filter = true) {
    BackwardCase call(device(), inputs, storage);
    call.want_only(wanted);
    if (!with_filter) call.leave_out_filter();
    for (const std::string& variant : convnext::variants(device(), storage.branch)) {
      SCOPED_TRACE(variant);
      call.run(variant);
      call.expect_right();
    }
  }

  static void expect_both_passes(const BlockInputs& inputs, const Storage& storage = {}) {
    const ForwardCase call(device(), inputs, storage);
    for (const std::string& variant : convnext::variants(device(), storage.branch)) {
      SCOPED_TRACE(variant);
      call.run(variant, true);
      call.expect_right(true);
    }
    expect_gradients(inputs, storage, Gradients::all);
  }

  static std::vector<Storage> storages() {
    if (!device().is_cuda()) return {{}, {.nchw = Storage::kAllNchw}};
    return {{.nchw = Storage::kAllNchw},
            {.branch = DType::bf16, .residual = DType::bf16},
            {.branch = DType::bf16, .nchw = 5},
            {.branch = DType::f16, .residual = DType::f16, .nchw = Storage::kAllNchw}};
  }
};

TEST_P(Forms, TakesEveryNumberOfTapsWithAnyDilationAndPadding) {
  std::mt19937 generator(9);  // NOLINT(bugprone-random-generator-seed): a test must repeat
  const auto pick = [&](unsigned least, unsigned most) {
    return least + static_cast<unsigned>(generator() % (most - least + 1));
  };
  const auto axis = [&](unsigned count) {
    const unsigned dilation = pick(1, 3);
    return Taps{.count = count, .dilation = dilation, .padding = pick(0, (count - 1) * dilation)};
  };
  for (unsigned trial = 0; trial < 18; ++trial) {
    SCOPED_TRACE(trial);
    const BlockShape shape{pick(1, 3),
                           pick(1, 19),
                           pick(1, 35),
                           std::size_t{8} * pick(2, 5),
                           32,
                           axis(1 + trial / 2),
                           axis(1 + trial * 4 % 9)};
    expect_both_passes(random_block(shape, convnext::Gelu::erf, trial), {.nchw = pick(0, 15)});
  }
}

TEST_P(Forms, TakesSequencesAndDilatedImagesInEveryDtype) {
  for (const BlockShape& shape :
       {BlockShape{2, 1, 261, 40, 48, kOneTap, kCausal}, {1, 19, 35, 40, 32, kDilated, kDilated}}) {
    for (const Storage& storage : storages())
      expect_both_passes(with_layer_scale(random_block(shape), 1.5), storage);
  }
}

TEST_P(Forms, TakesFiltersThatReachBeyondTheImage) {
  const Taps sparse{.count = 3, .dilation = 4096, .padding = 4096};
  expect_both_passes(random_block({2, 3, 4, 16, 32, sparse, sparse}));
  expect_both_passes(random_block({3, 1, 1, 16, 32, kLongest, kCausal}));
  expect_both_passes(random_block({1, 1, 150, 16, 32, kLongest, kLongest}));
  expect_both_passes(random_block({1, 37, 2, 16, 32, kLongest, kLongest}));
}

TEST_P(Forms, TakesTheOtherNorms) {
  for (const Norm norm : {Norm::rms, Norm::simple}) {
    for (const Storage& storage : storages())
      expect_both_passes(with_norm(random_block({3, 5, 4, 40, 80}), norm), storage);
    expect_both_passes(with_norm(random_block({1, 4, 4, 128, 512}), norm));
    expect_both_passes(with_norm(random_block({1, 1, 9, 264, 64, kOneTap, kCausal}), norm));
  }
}

TEST_P(Forms, ComputesOnlyTheWantedGradients) {
  const BlockInputs narrow = random_block({3, 9, 5, 40, 80});
  for (const Gradients wanted : {Gradients::input, Gradients::parameters}) {
    for (const Storage& storage : storages()) {
      expect_gradients(narrow, storage, wanted);
      expect_gradients(with_layer_scale(without_grn(narrow), 1), storage, wanted);
    }
    expect_gradients(random_block({1, 4, 4, 128, 512}), {}, wanted);
    expect_gradients(without_grn(random_block({1, 3, 5, 136, 64, kDilated, kCausal})), {.drop_path = false},
                     wanted);
  }
}

TEST_P(Forms, LeavesOutTheFiltersGradientsAndThenReadsNoInput) {
  const BlockInputs narrow = with_layer_scale(random_block({3, 9, 5, 40, 80}), 1);
  for (const Gradients wanted : {Gradients::all, Gradients::parameters}) {
    for (const Storage& storage : storages()) expect_gradients(narrow, storage, wanted, false);
    expect_gradients(random_block({1, 4, 4, 128, 512}), {}, wanted, false);
    expect_gradients(without_grn(random_block({1, 3, 5, 136, 64, kDilated, kCausal})), {}, wanted, false);
  }
}

TEST_P(Forms, TakesTheVisibleTokensOfMaskedPictures) {
  const BlockInputs inputs = with_mask(random_block({3, 1, 76, 40, 48}), 11, 18);
  for (const Storage& storage : storages()) expect_both_passes(inputs, storage);
  for (const Gradients wanted : {Gradients::input, Gradients::parameters})
    expect_gradients(inputs, {}, wanted);
  expect_both_passes(with_mask(random_block({1, 1, 90, 552, 16}), 30, 9));
  expect_both_passes(with_mask(random_block({2, 3, 4, 128, 512}), 5, 5));
  expect_both_passes(with_mask(random_block({2, 5, 8, 16, 32, kDilated, kCausal}), 4, 10));
}

TEST_P(Forms, NarrowBlocksAreWithinTheFastLimit) {
  expect_both_passes(random_block({3, 7, 7, 40, 160}), {.precision = convnext::Precision::fast});
}

NEARLIGHT_ON_EVERY_DEVICE(Forms);

TEST(FilterTiling, CoversTheImageAndFitsSharedMemory) {
  using namespace convnext;
  for (int index = 0; index < 40 * 200 * 3; ++index) {
    const FilterAxis axis{.taps = kLongestFilter, .dilation = 1 + index % 3, .padding = 0};
    const Shape shape{1, 1 + index / 3 % 40, 1 + index / 120, 8, 8, {axis, axis}};
    const FilterTiling tiling = tile_for_filter(shape);
    ASSERT_LE(tiling.halo_pixels(), kMostHaloPixels);
    ASSERT_LE(tiling.tile_pixels(), kMostTileStrips * kStripPixels);
    ASSERT_GE(tiling.rows.tiles() * tiling.rows.outputs, shape.height);
    ASSERT_GE(tiling.columns.tiles() * tiling.columns.outputs, shape.width);
  }
}

}  // namespace
}  // namespace nearlight::test
