#include "nearlight/tensor.hpp"

#include "support/errors.hpp"

namespace nearlight {
namespace {

TensorView dense(const Dims& shape) {
  return TensorView::row_major(nullptr, DType::f32, Device::cpu(), shape);
}

TEST(Dims, CopiesAreIndependentAtEveryRank) {
  for (std::size_t rank = 1; rank < 10; ++rank) {
    const std::vector<std::int64_t> values(rank, 3);
    const Dims original(values);
    Dims copy = original;
    EXPECT_EQ(copy, original);
    copy[rank - 1] = 4;
    EXPECT_THAT(std::vector(original.begin(), original.end()), testing::ElementsAreArray(values));
    EXPECT_NE(copy, original);
  }
}

TEST(TensorView, KnowsItsSizeAndStrides) {
  EXPECT_EQ(to_string(dense({2, 3, 5}).strides), "[15, 5, 1]");
  EXPECT_EQ(dense({2, 3, 5}).elements(), 30);
  EXPECT_EQ(dense({}).elements(), 1);
  EXPECT_EQ(dense({2, 0}).elements(), 0);
}

TEST(TensorView, OnlyAxesLongerThanOneDecideTheOrder) {
  EXPECT_TRUE(dense({4, 1}).permuted({1, 0}).is_row_major());
  EXPECT_TRUE(dense({4, 0}).permuted({1, 0}).is_row_major());
  EXPECT_FALSE(dense({4, 2}).permuted({1, 0}).is_row_major());
}

TEST(TensorView, PermutesByAnOrderOnly) {
  const TensorView view = dense({2, 3, 5}).permuted({2, 0, 1});
  EXPECT_EQ(view.shape, (Dims{5, 2, 3}));
  EXPECT_EQ(view.strides, (Dims{1, 15, 5}));
  for (const Dims& order : {Dims{0, 1}, Dims{0, 1, 1}, Dims{0, 1, 3}, Dims{-1, 0, 1}}) {
    EXPECT_THAT([&] { return view.permuted(order); }, test::refuses(to_string(order)));
  }
}

TEST(DType, NamesAreReadBack) {
  for (int code = 0; code <= static_cast<int>(DType::boolean); ++code) {
    EXPECT_EQ(parse_dtype(name_of(static_cast<DType>(code))), static_cast<DType>(code));
  }
  EXPECT_EQ(size_of(parse_dtype("bf16")), 2U);
  EXPECT_EQ(size_of(parse_dtype("complex128")), 16U);
  EXPECT_THAT([] { parse_dtype("float"); }, test::refuses("unknown dtype 'float'"));
}

}  // namespace
}  // namespace nearlight
