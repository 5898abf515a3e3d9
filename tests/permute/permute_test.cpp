#include "nearlight/permute.hpp"

#include <array>
#include <cmath>
#include <numeric>

#include "nearlight/array.hpp"
#include "nearlight/permute.h"
#include "ops/permute/backends.hpp"
#include "permute/strided_case.hpp"
#include "support/devices.hpp"
#include "support/errors.hpp"
#include "support/two_streams.hpp"

namespace nearlight {
namespace {

using test::permuted;
using test::refuses;
using test::Strided;
using test::StridedArray;

constexpr std::array kOneOfEachSize{DType::u8, DType::bf16, DType::f32, DType::f64, DType::c128};

Strided dense(const Dims& shape, std::int64_t offset = 0) {
  return {shape, row_major_strides(shape), offset};
}

Strided reversed(std::size_t rank, std::int64_t extent) {
  std::vector<std::int64_t> order(rank);
  std::iota(order.rbegin(), order.rend(), 0);
  return permuted(Dims(std::vector(rank, extent)), Dims(order));
}

Dims random_shape(double room, std::mt19937& random) {
  std::vector<std::int64_t> extents(random() % 7);
  for (std::int64_t& extent : extents) {
    extent = std::lround(std::pow(room, std::uniform_real_distribution(0.0, 0.8)(random)));
    room = std::max(room / static_cast<double>(extent), 1.0);
  }
  return Dims(extents);
}

class StridedCopy : public test::OnEveryDevice {
 protected:
  static void expect_right(DType dtype, const Strided& to, const Strided& from,
                           const test::Caller& caller = test::call_once) {
    const StridedArray source(device(), dtype, from);
    for (const char* variant : device().is_cuda() ? std::vector{"direct", "tiled"} : std::vector{""}) {
      StridedArray destination(device(), dtype, to);
      destination.expect_copy_of(source);
      caller(
          [&](StreamView stream) { strided_copy(destination.view(), source.view(), {stream}, {variant}); });
      synchronize(device());
      EXPECT_EQ(destination.first_difference(), "") << "variant '" << variant << "', source strides "
                                                    << to_string(from.strides) << " + " << from.offset;
    }
  }
};

TEST_P(StridedCopy, MovesTheCommonLayoutsAtEveryWidth) {
  const std::vector<Strided> sources{permuted({128, 192}, {1, 0}),
                                     permuted({131, 259}, {1, 0}),
                                     permuted({2, 96, 7, 20}, {0, 2, 3, 1}),              // NCHW to NHWC
                                     permuted({2, 37, 101, 3}, {0, 3, 1, 2}),             // HWC to CHW
                                     permuted({3, 5003}, {1, 0}),                         // and back
                                     permuted({2, 3, 4, 14, 4, 14}, {0, 2, 4, 1, 3, 5}),  // patches
                                     permuted({5, 2, 2, 6, 160}, {0, 3, 1, 4, 2}),        // pixel shuffle
                                     permuted({1000, 3, 5}, {0, 2, 1}),
                                     permuted({3, 7, 5, 64}, {0, 2, 1, 3}),
                                     reversed(3, 20),
                                     reversed(8, 3),
                                     reversed(14, 2),
                                     dense({20011})};
  for (const DType dtype : kOneOfEachSize) {
    for (const Strided& source : sources) {
      expect_right(dtype, dense(source.shape), source);
      expect_right(dtype, dense(source.shape, 1), {source.shape, source.strides, 3});
    }
  }
}

TEST_P(StridedCopy, RunsFromTwoThreadsOnTwoStreams) {
  test::on_two_streams(device(), [](unsigned seed, const test::Caller& caller) {
    expect_right(DType::f32, dense({259, 131 * seed}), permuted({131 * seed, 259}, {1, 0}), caller);
  });
}

// Small arrays get small tiles, which have no halo.
TEST_P(StridedCopy, MovesOddArraysInFullSizedTiles) {
  expect_right(DType::f32, dense({2051, 2049}), permuted({2049, 2051}, {1, 0}));
  expect_right(DType::u8, dense({3001, 3003}, 5), permuted({3003, 3001}, {1, 0}));
}

TEST_P(StridedCopy, MovesRandomLayouts) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 400 && !HasFailure(); ++trial) {
    const Dims shape = random_shape(30000, random);
    const Strided to = test::random_layout(shape, false, random);
    expect_right(kOneOfEachSize[trial % kOneOfEachSize.size()], to, test::random_layout(shape, true, random));
  }
}

TEST_P(StridedCopy, TakesScalarsEmptyArraysAndAnyRank) {
  expect_right(DType::c128, dense({}), dense({}));
  expect_right(DType::f32, dense({3, 0, 2}), dense({3, 0, 2}));
  std::vector<std::int64_t> extents(100, 1);
  extents[7] = extents[93] = 5;
  std::mt19937 random(2);
  expect_right(DType::i16, dense(Dims(extents)), test::random_layout(Dims(extents), false, random));
}

TEST_P(StridedCopy, PermutesByTheOrderOfNumPy) {
  std::array<std::int32_t, 12> values{};
  std::iota(values.begin(), values.end(), 0);
  const TensorView on_host = TensorView::row_major(values.data(), DType::i32, Device::cpu(), {2, 3, 2});
  const Array from = upload(on_host, device());
  const Array to(DType::i32, device(), {2, 2, 3});
  permute(to.view(), from.view(), {2, 0, 1});
  transfer(TensorView::row_major(values.data(), DType::i32, Device::cpu(), {2, 2, 3}), to.view());
  EXPECT_THAT(values, testing::ElementsAre(0, 2, 4, 6, 8, 10, 1, 3, 5, 7, 9, 11));
}

TEST_P(StridedCopy, CopiesBetweenInterleavedViews) {
  std::array<std::uint8_t, 6> values{1, 2, 3, 4, 5, 6};
  const TensorView on_host = TensorView::row_major(values.data(), DType::u8, Device::cpu(), {6});
  const Array array = upload(on_host, device());
  auto* const first = static_cast<std::uint8_t*>(array.view().data);
  strided_copy({first + 1, DType::u8, device(), {3}, {2}}, {first, DType::u8, device(), {3}, {2}});
  transfer(on_host, array.view());
  EXPECT_THAT(values, testing::ElementsAre(1, 1, 3, 3, 5, 5));
}

TEST_P(StridedCopy, RefusalsNameTheCause) {
  const Array first(DType::f32, device(), {4, 4});
  const Array second(DType::f32, device(), {4, 4});
  const TensorView& from = first.view();
  const auto copying_to = [&](const Dims& shape, const Dims& strides, DType dtype = DType::f32) {
    return [=, to = second.view().data] { strided_copy({to, dtype, device(), shape, strides}, from); };
  };
  EXPECT_THAT(copying_to({2, 8}, {8, 1}), refuses("strided_copy: to must have shape [4, 4], but has [2, 8]"));
  EXPECT_THAT(copying_to({4, 4}, {4, 1}, DType::i32), refuses("to must be float32, but is int32"));
  EXPECT_THAT(copying_to({4, 4}, {0, 1}), refuses("to must not overlap itself"));
  EXPECT_THAT(copying_to({4, 4}, {4}), refuses("to must have 2 strides"));
  EXPECT_THAT(copying_to({4, -4}, {4, 1}), refuses("to must have no negative extent"));
  EXPECT_THAT(copying_to({4, 4}, {INT64_MAX, 1}), refuses("to must fit in memory"));
  EXPECT_THAT([&] { permute(from, from, {1, 0}); }, refuses("permute: to must not overlap from"));
  EXPECT_THAT([&] { permute(second.view(), from, {1, 1}); },
              refuses("order must name each of the 2 axes once"));
  EXPECT_THAT([&] { strided_copy(second.view(), from, {}, {"fastest"}); }, refuses("but is 'fastest'"));
}

NEARLIGHT_ON_EVERY_DEVICE(StridedCopy);

#if NEARLIGHT_HAS_CUDA
using FullTiles = test::OnGpu;

// Planned for one multiprocessor, small arrays get the tiles of large ones.
TEST_F(FullTiles, MoveRandomLayouts) {
  std::mt19937 random(5);
  int with_halo = 0;
  for (int trial = 0; trial < 500; ++trial) {
    const DType dtype = kOneOfEachSize[trial % kOneOfEachSize.size()];
    const Dims shape = random_shape(400000.0 / static_cast<double>(size_of(dtype)), random);
    const StridedArray source(Device::cuda(), dtype, test::random_layout(shape, true, random));
    StridedArray destination(Device::cuda(), dtype, test::random_layout(shape, false, random));
    const permutation::Layout layout = permutation::simplify(destination.view(), source.view());
    if (!can_tile(layout)) continue;
    const permutation::TiledPlan plan = plan_tiled(layout, {.name = "tiny", .multiprocessors = 1});
    with_halo += plan.halo > 0 ? 1 : 0;
    launch(plan, {});
    destination.expect_copy_of(source);
    ASSERT_EQ(destination.first_difference(), "") << "source strides " << to_string(source.view().strides);
  }
  EXPECT_GT(with_halo, 20);
}
#endif

using HugeCopy = test::OnGpu;

TEST_F(HugeCopy, ReachesBeyondFourGigabytes) {
  constexpr std::int64_t kRows = 65539;
  constexpr std::int64_t kColumns = 65543;
  const Device gpu = Device::cuda();
  if (properties_of(gpu).memory_bytes < std::size_t{3} * kRows * kColumns) GTEST_SKIP() << "needs 13 GB";
  std::vector<std::uint8_t> column(kRows);
  for (std::size_t row = 0; row < column.size(); ++row) column[row] = row % 251;
  const Array values = upload(TensorView::row_major(column.data(), DType::u8, Device::cpu(), {kRows}), gpu);
  {
    const Array wide(DType::u8, gpu, {kRows, kColumns});
    const Array tall = Array::zeros(DType::u8, gpu, {kColumns, kRows});
    strided_copy(wide.view(), {values.view().data, DType::u8, gpu, {kRows, kColumns}, {1, 0}});
    permute(tall.view(), wide.view(), {1, 0});
    for (const std::int64_t row : {std::int64_t{0}, kColumns / 2, kColumns - 1}) {
      const Array found = download(
          {static_cast<std::uint8_t*>(tall.view().data) + (row * kRows), DType::u8, gpu, {kRows}, {1}});
      EXPECT_TRUE(std::equal(column.begin(), column.end(), static_cast<std::uint8_t*>(found.view().data)))
          << row;
    }
  }
  release_unused_memory(gpu);
}

TEST(PermuteFromC, TakesADtypeOfAnySize) {
  std::string from = "aaabbbcccdddeeefff";
  std::string to(from.size(), '.');
  std::array<std::int64_t, 2> from_shape{2, 3};
  std::array<std::int64_t, 2> to_shape{3, 2};
  const std::array<std::int64_t, 2> order{1, 0};
  const DLDataType pixel{kDLUInt, 8, 3};
  const DLTensor source{from.data(), {kDLCPU, 0}, 2, pixel, from_shape.data(), nullptr, 0};
  const DLTensor destination{to.data(), {kDLCPU, 0}, 2, pixel, to_shape.data(), nullptr, 0};
  ASSERT_EQ(nearlight_permute(&destination, &source, order.data(), nullptr, nullptr), NEARLIGHT_OK);
  EXPECT_EQ(to, "aaadddbbbeeecccfff");
  EXPECT_EQ(nearlight_permute(&destination, &source, nullptr, nullptr, nullptr), NEARLIGHT_INVALID_ARGUMENT);
  EXPECT_STREQ(nearlight_last_error(), "permute: order must not be null");
}

}  // namespace
}  // namespace nearlight
