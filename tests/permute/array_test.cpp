#include "nearlight/array.hpp"

#include <array>

#include "nearlight/runtime.h"
#include "permute/strided_case.hpp"
#include "support/devices.hpp"
#include "support/errors.hpp"

namespace nearlight {
namespace {

using Arrays = test::OnEveryDevice;
using test::refuses;
using test::StridedArray;

TEST_P(Arrays, TransferAnyLayoutToAnyOther) {
  std::mt19937 random(3);
  const Stream stream(device());
  const Dims shape{5, 33, 4};
  for (int trial = 0; trial < 60; ++trial) {
    const Device from = trial % 2 == 0 ? Device::cpu() : device();
    const Device to = trial % 2 == 0 ? device() : Device::cpu();
    const StridedArray source(from, DType::i16, test::random_layout(shape, true, random));
    StridedArray destination(to, DType::i16, test::random_layout(shape, false, random));
    destination.expect_copy_of(source);
    transfer(destination.view(), source.view(), stream.view());
    ASSERT_EQ(destination.first_difference(), "");
  }
}

TEST_P(Arrays, FillOnlyTheirOwnElements) {
  std::mt19937 random(4);
  for (const DType dtype : {DType::u8, DType::f16, DType::f32, DType::c64, DType::c128}) {
    for (int trial = 0; trial < 20; ++trial) {
      StridedArray array(device(), dtype,
                         test::random_layout({1 + (trial % 3), 48 + (trial % 2)}, false, random));
      test::Bytes element(size_of(dtype), 7);
      if (trial % 4 != 0) std::ranges::generate(element, [&] { return static_cast<std::uint8_t>(random()); });
      array.expect_all(element);
      fill(array.view(), std::as_bytes(std::span(element)));
      ASSERT_EQ(array.first_difference(), "");
    }
  }
}

TEST_P(Arrays, ZerosAreZeroInReusedMemory) {
  const Stream stream(device());
  fill(Array(DType::f64, device(), {3}, stream.view()).view(), 2.5, stream.view());
  const Array found = download(Array::zeros(DType::f64, device(), {3}, stream.view()).view(), stream.view());
  const auto* values = static_cast<const double*>(found.view().data);
  EXPECT_THAT(std::vector(values, values + 3), testing::Each(0.0));
}

TEST_P(Arrays, RefusalsNameTheCause) {
  const Array array(DType::f64, device(), {3});
  EXPECT_THAT([&] { fill(array.view(), 1); }, refuses("must have the 8 bytes of a float64, but has 4"));
  EXPECT_THAT([&] { transfer(array.view(), Array(DType::f64, Device::cpu(), {4}).view()); },
              refuses("transfer: to must have shape [4], but has [3]"));
  EXPECT_THAT([] { Array(DType::u8, device(), {2, -1}); }, refuses("no negative extent"));
  EXPECT_THAT([] { Array(DType::c128, device(), {1L << 40, 1L << 40}); },
              refuses<OutOfMemory>("out of memory"));
}

TEST_P(Arrays, WorkFromC) {
  const DLDevice place{device().is_cuda() ? kDLCUDA : kDLCPU, 0};
  const DLDataType dtype{kDLFloat, 32, 1};
  const std::array<std::int64_t, 2> shape{2, 2};
  const float value = 1.5F;
  void* stream = nullptr;
  DLManagedTensor* array = nullptr;
  DLManagedTensor* found = nullptr;
  ASSERT_EQ(nearlight_stream_create(place, &stream), NEARLIGHT_OK);
  ASSERT_EQ(nearlight_zeros(dtype, place, 2, shape.data(), stream, &array), NEARLIGHT_OK);
  DLTensor column = array->dl_tensor;
  column.ndim = 1;
  ASSERT_EQ(nearlight_fill(&column, &value, stream), NEARLIGHT_OK);
  ASSERT_EQ(nearlight_download(&array->dl_tensor, stream, &found), NEARLIGHT_OK);
  nearlight_free(array);
  ASSERT_EQ(nearlight_upload(&found->dl_tensor, place, stream, &array), NEARLIGHT_OK);
  ASSERT_EQ(nearlight_transfer(&found->dl_tensor, &array->dl_tensor, stream), NEARLIGHT_OK);
  const auto* values = static_cast<const float*>(found->dl_tensor.data);
  EXPECT_THAT(std::vector(values, values + 4), testing::ElementsAre(1.5, 0, 1.5, 0));
  nearlight_free(array);
  nearlight_free(found);

  const std::int64_t huge = std::int64_t{1} << 50U;
  EXPECT_EQ(nearlight_empty(dtype, place, 1, &huge, stream, &array), NEARLIGHT_OUT_OF_MEMORY);
  EXPECT_EQ(array, nullptr);
  EXPECT_EQ(nearlight_stream_destroy(stream), NEARLIGHT_OK);
  int no_stream = 0;
  EXPECT_EQ(nearlight_stream_destroy(&no_stream), NEARLIGHT_INVALID_ARGUMENT);
}

NEARLIGHT_ON_EVERY_DEVICE(Arrays);

}  // namespace
}  // namespace nearlight
