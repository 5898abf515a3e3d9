// One suite runs on every device: derive from OnEveryDevice and use NEARLIGHT_ON_EVERY_DEVICE.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <ostream>
#include <string_view>

#include "nearlight/runtime.hpp"

namespace nearlight {

// GoogleTest looks this name up.
inline void PrintTo(Device device, std::ostream* out) { *out << to_string(device); }  // NOLINT

}  // namespace nearlight

namespace nearlight::test {

/// For SetUp: skips the test without `device`, or fails it under NEARLIGHT_REQUIRE_GPU=1.
inline void require_device(Device device) {
  const auto reason = why_unavailable(device);
  if (!reason) return;
  const char* required = std::getenv("NEARLIGHT_REQUIRE_GPU");
  if (required != nullptr && std::string_view(required) == "1") FAIL() << "a GPU is required: " << *reason;
  GTEST_SKIP() << "needs a GPU: " << *reason;
}

class OnGpu : public testing::Test {
 protected:
  void SetUp() override { require_device(Device::cuda()); }
};

class OnEveryDevice : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override { require_device(device()); }
  static Device device() { return GetParam(); }
};

}  // namespace nearlight::test

#define NEARLIGHT_ON_EVERY_DEVICE(suite)                                                                    \
  INSTANTIATE_TEST_SUITE_P(On, suite, testing::Values(nearlight::Device::cpu(), nearlight::Device::cuda()), \
                           [](const auto& given) { return given.param.is_cuda() ? "cuda" : "cpu"; })
