// One suite runs on every device: derive from OnEveryDevice and use NEARLIGHT_ON_EVERY_DEVICE.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <ostream>
#include <string>
#include <string_view>

#include "nearlight/runtime.hpp"

namespace nearlight {

// GoogleTest looks this name up.
inline void PrintTo(Device device, std::ostream* out) { *out << to_string(device); }  // NOLINT

}  // namespace nearlight

namespace nearlight::test {

/// Skips the test, or fails it under NEARLIGHT_REQUIRE_GPU=1. The caller returns.
inline void give_up(const std::string& needed) {
  const char* required = std::getenv("NEARLIGHT_REQUIRE_GPU");
  if (required != nullptr && std::string_view(required) == "1") FAIL() << "it requires " << needed;
  GTEST_SKIP() << "needs " << needed;
}

/// For SetUp.
inline void require_device(Device device) {
  if (const auto reason = why_unavailable(device)) give_up("a GPU: " + *reason);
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
