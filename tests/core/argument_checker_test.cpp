#include "core/argument_checker.hpp"

#include "core/workspace.hpp"
#include "support/errors.hpp"

namespace nearlight {
namespace {

class Checker : public testing::Test {
 protected:
  alignas(16) std::array<float, 8> memory{};
  TensorView tensor = TensorView::row_major(memory.data(), DType::f32, Device::cpu(), {2, 3});
  ArgumentChecker check{"op", "x", tensor, Pointers::required};
};

TEST_F(Checker, NamesTheArgumentWhatWasExpectedAndWhatCame) {
  const auto read = [&] { return check.floats("w", tensor, {2, 3}); };
  EXPECT_EQ(read(), memory.data());
  tensor.strides = {1, 2};
  EXPECT_THAT(read, test::refuses("op: w must be contiguous, with strides [3, 1], but has [1, 2]"));
  tensor.data = nullptr;
  EXPECT_THAT(read, test::refuses("op: w has a null data pointer"));
  tensor.device = Device::cuda(1);
  EXPECT_THAT(read, test::refuses("op: w must be on cpu like x, but is on cuda:1"));
  tensor.dtype = DType::f64;
  EXPECT_THAT(read, test::refuses("op: w must be float32, but is float64"));
  tensor.shape = {3, 2};
  EXPECT_THAT(read, test::refuses("op: w must have shape [2, 3], but has [3, 2]"));
}

TEST_F(Checker, WantsAnAlignedWorkspaceOfTheSize) {
  Context context{.workspace = memory.data(), .workspace_bytes = 16};
  EXPECT_NO_THROW(check.workspace(context, 16));
  EXPECT_THAT([&] { check.workspace(context, 17); }, test::refuses("must hold 17 bytes, but holds 16"));
  context.workspace = &memory[1];
  EXPECT_THAT([&] { check.workspace(context, 16); }, test::refuses("multiple of 16 bytes"));
}

TEST(WorkspaceCarver, CountsWhatItWouldHandOut) {
  std::array<std::byte, 1024> memory{};
  WorkspaceCarver counter;
  WorkspaceCarver carver(memory.data());
  EXPECT_EQ(counter.take<float>(65), nullptr);
  EXPECT_EQ(static_cast<void*>(carver.take<float>(65)), memory.data());
  EXPECT_EQ(counter.used_bytes(), 512U);
  EXPECT_EQ(carver.take_bytes(1), &memory[512]);
}

}  // namespace
}  // namespace nearlight
