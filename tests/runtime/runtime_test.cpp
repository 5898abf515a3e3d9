#include <numeric>
#include <vector>

#include "support/devices.hpp"
#include "support/errors.hpp"

namespace nearlight {
namespace {

using Runtime = test::OnEveryDevice;

TEST_P(Runtime, CopiesAndFillsInStreamOrder) {
  std::vector<std::uint8_t> sent(200);
  std::iota(sent.begin(), sent.end(), std::uint8_t{0});
  std::vector<std::uint8_t> received(sent.size());
  const Stream stream(device());
  const Buffer buffer(device(), sent.size());
  copy_bytes(buffer.data(), device(), sent.data(), Device::cpu(), sent.size(), stream.view());
  fill_bytes(buffer.data(), device(), 255, 50, stream.view());
  copy_bytes(received.data(), Device::cpu(), buffer.data(), device(), sent.size(), stream.view());
  stream.synchronize();
  std::fill_n(sent.begin(), 50, 255);
  EXPECT_EQ(received, sent);
}

TEST_P(Runtime, BuffersAreAlignedAndMove) {
  Buffer buffer(device(), 3);
  const void* memory = buffer.data();
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(memory) % 256, 0U);
  const Buffer owner = std::move(buffer);
  EXPECT_EQ(owner.data(), memory);
  EXPECT_EQ(owner.bytes(), 3U);
  EXPECT_EQ(Buffer(device(), 0).data(), nullptr);
}

TEST_P(Runtime, StaysUsableAfterRunningOutOfMemory) {
  EXPECT_THAT([] { return Buffer(device(), std::size_t{1} << 50U); },
              test::refuses<OutOfMemory>("1125899906842624 bytes"));
  EXPECT_NE(Buffer(device(), 64).data(), nullptr);
  EXPECT_NO_THROW(synchronize(device()));
}

TEST_P(Runtime, DescribesTheDevice) {
  const DeviceProperties& properties = properties_of(device());
  EXPECT_EQ(properties.kind, device().kind);
  EXPECT_NE(properties.name, "");
  EXPECT_GT(properties.multiprocessors, 0);
  EXPECT_GT(properties.memory_bytes, 0U);
}

NEARLIGHT_ON_EVERY_DEVICE(Runtime);

TEST(Devices, AMissingGpuIsAnErrorThatSaysWhy) {
  for (const Device device : {Device::cuda(-1), Device::cuda(cuda_device_count())}) {
    const std::string reason = why_unavailable(device).value_or("");
    EXPECT_NE(reason, "");
    EXPECT_THAT([&] { return Buffer(device, 1); },
                test::refuses<DeviceUnavailable>(to_string(device) + ": " + reason));
  }
}

}  // namespace
}  // namespace nearlight
