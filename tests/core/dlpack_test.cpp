#include "nearlight/dlpack.hpp"

#include "support/errors.hpp"

namespace nearlight {
namespace {

class DLPack : public testing::Test {
 protected:
  std::array<float, 8> memory{};
  TensorView view =
      TensorView::row_major(memory.data(), DType::f32, Device::cuda(3), {2, 3}).permuted({1, 0});
  DLTensor tensor = to_dltensor(view);
};

TEST_F(DLPack, EveryDTypeMakesTheRoundTrip) {
  for (int code = 0; code <= static_cast<int>(DType::boolean); ++code) {
    view.dtype = static_cast<DType>(code);
    tensor = to_dltensor(view);
    EXPECT_EQ(tensor.dtype.bits, 8 * size_of(view.dtype));
    const TensorView back = to_view(tensor);
    EXPECT_EQ(std::tie(back.data, back.dtype, back.device, back.shape, back.strides),
              std::tie(view.data, view.dtype, view.device, view.shape, view.strides));
  }
}

TEST_F(DLPack, NullStridesAreRowMajorAndTheOffsetCounts) {
  tensor.strides = nullptr;
  tensor.byte_offset = 8;
  EXPECT_EQ(to_view(tensor).strides, (Dims{2, 1}));
  EXPECT_EQ(to_view(tensor).data, &memory[2]);
}

TEST_F(DLPack, RefusesWhatItDoesNotKnow) {
  const auto read = [&] { return to_view(tensor); };
  tensor.device.device_type = kDLOpenCL;
  EXPECT_THAT(read, test::refuses("device type 4"));
  tensor.dtype.lanes = 4;
  EXPECT_THAT(read, test::refuses("4 lanes"));
  tensor.shape = nullptr;
  EXPECT_THAT(read, test::refuses("without a valid shape"));
}

}  // namespace
}  // namespace nearlight
