#include <algorithm>
#include <numeric>
#include <thread>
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

TEST_P(Runtime, ThePoolReusesWhatAStreamHasFreed) {
  const Stream stream(device());
  const void* first = Buffer(device(), 1000, stream.view()).data();
  const Buffer second(device(), 1001, stream.view());
  EXPECT_EQ(second.data(), first);
  EXPECT_EQ(second.bytes(), 1001U);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(first) % 256, 0U);
  EXPECT_NE(Buffer(device(), 1000, stream.view()).data(), first);
  EXPECT_EQ(Buffer::zeros(device(), 0).device(), device());
  EXPECT_THAT([] { return Buffer::zeros(device(), SIZE_MAX); }, test::refuses<OutOfMemory>("out of memory"));
}

// Large enough for the pinned ring to go round, and no multiple of its chunks.
TEST_P(Runtime, ThreadsMakeLargeRoundTripsSideBySide) {
  const auto round_trips = [](std::uint32_t first) {
    const Stream stream(device());
    std::vector<std::uint32_t> values(9'000'001);
    const std::size_t bytes = values.size() * sizeof(first);
    const Buffer buffer(device(), bytes, stream.view());
    for (int trip = 0; trip < 2; ++trip, ++first) {
      std::iota(values.begin(), values.end(), first);
      copy_bytes(buffer.data(), device(), values.data(), Device::cpu(), bytes, stream.view());
      std::ranges::fill(values, 0);
      copy_bytes(values.data(), Device::cpu(), buffer.data(), device(), bytes, stream.view());
      stream.synchronize();
      EXPECT_TRUE(std::ranges::all_of(
          values, [&, next = first](std::uint32_t value) mutable { return value == next++; }));
    }
  };
  round_trips(1);
  const std::jthread other(round_trips, 100);
  round_trips(200);
}

TEST_P(Runtime, DescribesTheDevice) {
  const DeviceProperties& properties = properties_of(device());
  EXPECT_EQ(properties.kind, device().kind);
  EXPECT_NE(properties.name, "");
  EXPECT_GT(properties.multiprocessors, 0);
  EXPECT_GT(properties.memory_bytes, 0U);
}

NEARLIGHT_ON_EVERY_DEVICE(Runtime);

using GpuPool = test::OnGpu;

TEST_F(GpuPool, KeepsAStreamsBlocksFromOtherStreams) {
  const Stream first(Device::cuda());
  const Stream second(Device::cuda());
  const void* freed = Buffer::zeros(Device::cuda(), 4096, first.view()).data();
  EXPECT_NE(Buffer(Device::cuda(), 4096, second.view()).data(), freed);
}

// Named apart, since it takes all of the GPU's memory.
using FullGpu = test::OnGpu;

TEST_F(FullGpu, IsAnErrorAndThenItsMemoryServesAgain) {
  const Device gpu = Device::cuda();
  const Stream stream(gpu);
  const std::size_t share = properties_of(gpu).memory_bytes / 8;
  std::vector<Buffer> held;
  const auto fill_up = [&] {
    while (held.size() <= 8) held.emplace_back(gpu, share, stream.view());
  };
  EXPECT_THAT(fill_up, test::refuses<OutOfMemory>("on cuda:0: out of memory"));
  const std::size_t got = held.size();
  held.clear();
  EXPECT_EQ(Buffer(gpu, got / 2 * share).bytes(), got / 2 * share);  // the pool has to give it back
  EXPECT_NE(Buffer::zeros(gpu, 64, stream.view()).data(), nullptr);
  EXPECT_NO_THROW(release_unused_memory(gpu));
}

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
