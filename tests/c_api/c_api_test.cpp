#include <gmock/gmock.h>

#include <deque>
#include <random>
#include <thread>

#include "nearlight/convnext.hpp"
#include "nearlight/dlpack.hpp"
#include "nearlight/nearlight.h"
#include "nearlight/runtime.hpp"
#include "nearlight/version.hpp"

namespace nearlight {
namespace {

using testing::HasSubstr;

// One call's arguments on the CPU, both as C and as C++ see them.
class CInterface : public testing::Test {
 protected:
  void SetUp() override {
    const Dims image{2, 8, 3, 5};
    c.struct_size = sizeof(c);
    c.grad_y = draw(cpp.grad_y, image);
    c.x = draw(cpp.x, image);
    c.parameters = draw(cpp.parameters);
    c.saved = {draw(cpp.saved.normalized, image), draw(cpp.saved.rstd, {2, 3, 5}),
               draw(cpp.saved.expanded, {2, 3, 5, 16}), draw(cpp.saved.global_norm.emplace(), {2, 16})};
    c.sample_scale = draw(cpp.sample_scale.emplace(), {2});
    c.grad_x = draw(cpp.grad_x, image);
    c.grad_parameters = draw(cpp.grad_parameters);
    c.layer_scale = draw(cpp.parameters.layer_scale.emplace(), {8});
    c.grad_layer_scale = draw(cpp.grad_parameters.layer_scale.emplace(), {8});
  }

  const DLTensor* draw(TensorView& view, const Dims& shape) {
    view = TensorView::row_major(nullptr, DType::f32, Device::cpu(), shape);
    std::vector<float>& values = memory.emplace_back(view.elements());
    for (float& value : values) value = std::uniform_real_distribution(0.5F, 1.5F)(random);
    view.data = values.data();
    return &tensors.emplace_back(to_dltensor(view));
  }

  nearlight_convnext_parameters draw(convnext::Parameters& p) {
    return {draw(p.dwconv_weight, {8, 1, 7, 7}),
            draw(p.dwconv_bias, {8}),
            draw(p.norm_weight, {8}),
            draw(p.norm_bias, {8}),
            draw(p.expand_weight, {16, 8}),
            draw(p.expand_bias, {16}),
            draw(p.grn_weight.emplace(), {16}),
            draw(p.grn_bias.emplace(), {16}),
            draw(p.project_weight, {8, 16}),
            draw(p.project_bias, {8})};
  }

  // The forward pass on the same tensors, with y in grad_x's place.
  [[nodiscard]] nearlight_convnext_forward_arguments forward_arguments() const {
    nearlight_convnext_forward_arguments arguments{};
    arguments.struct_size = sizeof(arguments);
    arguments.x = c.x;
    arguments.parameters = c.parameters;
    arguments.layer_scale = c.layer_scale;
    arguments.sample_scale = c.sample_scale;
    arguments.y = c.grad_x;
    return arguments;
  }

  nearlight_status ask(const nearlight_options* options = nullptr) {
    return nearlight_convnext_backward_workspace_bytes(&c, options, &bytes);
  }

  std::string complaint(const nearlight_options* options = nullptr) {
    return ask(options) == NEARLIGHT_INVALID_ARGUMENT ? nearlight_last_error() : "(another status)";
  }

  std::mt19937 random{1};
  std::deque<std::vector<float>> memory;
  std::deque<DLTensor> tensors;
  convnext::BackwardArguments cpp;
  nearlight_convnext_backward_arguments c{};
  std::size_t bytes = 0;
};

TEST_F(CInterface, GivesTheBitsOfTheCppInterface) {
  for (const convnext::Options& options :
       {convnext::Options{}, {.gelu = convnext::Gelu::tanh, .grn_eps = 0.5F}}) {
    ASSERT_EQ(ask(), NEARLIGHT_OK) << nearlight_last_error();
    const Buffer workspace(Device::cpu(), bytes);
    const nearlight_context context{nullptr, workspace.data(), bytes};
    const auto before = memory;
    ASSERT_EQ(nearlight_convnext_backward(&c, nullptr, &context), NEARLIGHT_OK) << nearlight_last_error();
    const auto from_c = memory;
    EXPECT_NE(from_c, before);
    convnext::backward(cpp, {.workspace = workspace.data(), .workspace_bytes = bytes}, options);
    EXPECT_EQ(from_c, memory);
    c.gelu = NEARLIGHT_GELU_TANH;
    c.grn_eps = 0.5F;
  }
}

TEST_F(CInterface, TakesTheNormTheFiltersPlaceAndTheWantedGradients) {
  c.norm = NEARLIGHT_NORM_RMS;
  c.vertical.dilation = 2;
  c.horizontal = {.dilation = 0, .has_padding = 1, .padding = 0};
  c.wanted = NEARLIGHT_GRADIENTS_INPUT;
  c.grad_parameters = {};
  c.grad_layer_scale = nullptr;
  cpp.wanted = convnext::Gradients::input;
  ASSERT_EQ(ask(), NEARLIGHT_OK) << nearlight_last_error();
  const Buffer workspace(Device::cpu(), bytes);
  const nearlight_context context{nullptr, workspace.data(), bytes};
  const auto before = memory;
  ASSERT_EQ(nearlight_convnext_backward(&c, nullptr, &context), NEARLIGHT_OK) << nearlight_last_error();
  const auto from_c = memory;
  EXPECT_NE(from_c, before);
  convnext::backward(
      cpp, {.workspace = workspace.data(), .workspace_bytes = bytes},
      {.norm = convnext::Norm::rms, .vertical = {.dilation = 2}, .horizontal = {.padding = 0}});
  EXPECT_EQ(from_c, memory);
}

TEST_F(CInterface, NamesABadNormPlacementOrWish) {
  c.grad_x = nullptr;
  EXPECT_THAT(complaint(), HasSubstr("grad_x must not be null"));
  c.wanted = 3;
  EXPECT_THAT(complaint(), HasSubstr("wanted must be a NEARLIGHT_GRADIENTS_ value"));
  c.wanted = NEARLIGHT_GRADIENTS_PARAMETERS;
  EXPECT_EQ(ask(), NEARLIGHT_OK) << nearlight_last_error();
  c.grad_parameters.dwconv_weight = nullptr;
  EXPECT_THAT(complaint(), HasSubstr("grad_parameters.dwconv_weight must not be null"));
  c.grad_parameters.dwconv_bias = nullptr;
  EXPECT_EQ(ask(), NEARLIGHT_OK) << nearlight_last_error();
  c.horizontal.padding = 6;
  EXPECT_THAT(complaint(), HasSubstr("horizontal has a padding, but its has_padding is 0"));
  c.horizontal.has_padding = 1;
  c.norm = -1;
  EXPECT_THAT(complaint(), HasSubstr("norm must be a NEARLIGHT_NORM_ value"));
}

TEST_F(CInterface, ForwardGivesTheBitsOfTheCppInterface) {
  nearlight_convnext_forward_arguments arguments = forward_arguments();
  for (const convnext::Options& options :
       {convnext::Options{}, {.gelu = convnext::Gelu::tanh, .grn_eps = 0.5F, .norm_eps = 0.25F}}) {
    ASSERT_EQ(nearlight_convnext_forward_workspace_bytes(&arguments, nullptr, &bytes), NEARLIGHT_OK)
        << nearlight_last_error();
    const Buffer workspace(Device::cpu(), bytes);
    const nearlight_context context{nullptr, workspace.data(), bytes};
    const auto before = memory;
    ASSERT_EQ(nearlight_convnext_forward(&arguments, nullptr, &context), NEARLIGHT_OK)
        << nearlight_last_error();
    const auto from_c = memory;
    EXPECT_NE(from_c, before);
    convnext::forward(
        {.x = cpp.x, .parameters = cpp.parameters, .sample_scale = cpp.sample_scale, .y = cpp.grad_x},
        {.workspace = workspace.data(), .workspace_bytes = bytes}, options);
    EXPECT_EQ(from_c, memory);
    arguments.gelu = NEARLIGHT_GELU_TANH;
    arguments.grn_eps = 0.5F;
    arguments.norm_eps = 0.25F;
  }
}

TEST_F(CInterface, ForwardNamesABadArgument) {
  nearlight_convnext_forward_arguments arguments = forward_arguments();
  const auto expect_complaint = [&](const char* text) {
    EXPECT_EQ(nearlight_convnext_forward_workspace_bytes(&arguments, nullptr, &bytes),
              NEARLIGHT_INVALID_ARGUMENT);
    EXPECT_THAT(nearlight_last_error(), HasSubstr(text));
  };
  arguments.branch_dtype = {kDLBfloat, 16, 1};
  expect_complaint("branch_dtype must be float32 on the CPU");
  arguments.branch_dtype.bits = 24;
  expect_complaint("branch_dtype cannot be read");
  arguments.branch_dtype = {};
  arguments.saved.rstd = c.saved.rstd;
  expect_complaint("saved.normalized must not be null");
}

TEST_F(CInterface, ABlockMayLackGrnAndLayerScale) {
  c.parameters.grn_weight = c.parameters.grn_bias = c.saved.global_norm = nullptr;
  c.grad_parameters.grn_weight = c.grad_parameters.grn_bias = nullptr;
  EXPECT_EQ(ask(), NEARLIGHT_OK) << nearlight_last_error();
  c.grad_layer_scale = nullptr;
  EXPECT_THAT(complaint(), HasSubstr("layer_scale must be given"));
  c.struct_size = offsetof(nearlight_convnext_backward_arguments, layer_scale);
  EXPECT_EQ(ask(), NEARLIGHT_OK) << nearlight_last_error();
}

TEST_F(CInterface, NamesABadArgument) {
  EXPECT_EQ(nearlight_convnext_backward(&c, nullptr, nullptr), NEARLIGHT_INVALID_ARGUMENT);
  EXPECT_THAT(nearlight_last_error(), HasSubstr("context must not be null"));
  c.gelu = 7;
  EXPECT_THAT(complaint(), HasSubstr("gelu must be"));
  c.gelu = 0;
  c.grad_parameters.grn_bias = nullptr;
  EXPECT_THAT(complaint(), HasSubstr("grad_parameters.grn_bias must be given"));
  c.grad_parameters.norm_bias = nullptr;
  EXPECT_THAT(complaint(), HasSubstr("grad_parameters.norm_bias must not be null"));
  tensors.front().dtype.bits = 24;
  EXPECT_THAT(complaint(), HasSubstr("grad_y cannot be read"));
  c.struct_size = 0;
  EXPECT_THAT(complaint(), HasSubstr("arguments.struct_size"));
}

TEST_F(CInterface, KnowsTwoPrecisions) {
  nearlight_options options{sizeof(options), NEARLIGHT_PRECISION_FAST, 0, nullptr, {}};
  EXPECT_EQ(ask(&options), NEARLIGHT_OK);
  options.precision = 2;
  EXPECT_THAT(complaint(&options), HasSubstr("or NEARLIGHT_PRECISION_FAST, but is 2"));
}

TEST_F(CInterface, TakesOptionsFromOlderAndNewerHeaders) {
  struct {
    nearlight_options known;
    std::int64_t later;
  } options{{offsetof(nearlight_options, variant), 0, 1, "absent", {}}, 0};
  EXPECT_EQ(ask(&options.known), NEARLIGHT_OK);
  options.known.struct_size = sizeof(options);
  EXPECT_THAT(complaint(&options.known), HasSubstr("'absent'"));
  options.known.variant = nullptr;
  EXPECT_EQ(ask(&options.known), NEARLIGHT_OK);
  options.later = 1;
  EXPECT_THAT(complaint(&options.known), HasSubstr("does not know"));
}

TEST_F(CInterface, AMissingGpuHasItsOwnStatus) {
  for (DLTensor& tensor : tensors) tensor.device = {kDLCUDA, nearlight_cuda_device_count()};
  EXPECT_EQ(ask(), NEARLIGHT_DEVICE_UNAVAILABLE);
}

TEST_F(CInterface, AnAllocatorNeedsBothFunctions) {
  nearlight_options options{};
  options.struct_size = sizeof(options);
  options.allocator.release = [](void* /*owner*/, void* /*memory*/) {};
  EXPECT_THAT(complaint(&options), HasSubstr("options.allocator must have both functions or neither"));
}

TEST_F(CInterface, EachThreadHasItsOwnError) {
  EXPECT_EQ(nearlight_sol_convnextv2_backward(nullptr, 0, 0, nullptr, nullptr, nullptr),
            NEARLIGHT_INVALID_ARGUMENT);
  std::thread([] { EXPECT_STREQ(nearlight_last_error(), ""); }).join();
  EXPECT_THAT(nearlight_last_error(), HasSubstr("inputs must not be null"));
}

TEST_F(CInterface, DescribesTheBuild) {
  EXPECT_STREQ(nearlight_version(), version());
  EXPECT_EQ(nearlight_built_with_cuda() == 1, built_with_cuda());
  EXPECT_EQ(nearlight_machine_has_nvidia_gpu() == 1, machine_has_nvidia_gpu());
}

}  // namespace
}  // namespace nearlight
