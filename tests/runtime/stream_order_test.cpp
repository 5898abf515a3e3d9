// The runtime beside a program's own calls to CUDA.
#include <algorithm>
#include <chrono>
#include <thread>
#include <vector>

#include "runtime/cuda_status.hpp"
#include "support/devices.hpp"

namespace nearlight {
namespace {

constexpr Device kGpu = Device::cuda();
constexpr std::size_t kLarge = std::size_t{40} << 20U;

using StreamOrder = test::OnGpu;

cudaStream_t native(const Stream& stream) { return static_cast<cudaStream_t>(stream.view().handle); }

void delay(const Stream& stream) {
  const auto sleep = [](void*) { std::this_thread::sleep_for(std::chrono::milliseconds(50)); };
  check_cuda(cudaLaunchHostFunc(native(stream), sleep, nullptr), "delaying a stream");
}

bool holds_only(const Buffer& buffer, std::uint8_t value, const Stream& stream) {
  std::vector<std::uint8_t> found(buffer.bytes());
  copy_bytes(found.data(), Device::cpu(), buffer.data(), kGpu, found.size(), stream.view());
  stream.synchronize();
  return std::ranges::all_of(found, [&](std::uint8_t byte) { return byte == value; });
}

TEST_F(StreamOrder, LargeTransfersFollowEarlierWork) {
  const Stream stream(kGpu);
  const Buffer buffer(kGpu, kLarge, stream.view());
  const std::vector<std::uint8_t> sent(kLarge, 2);
  delay(stream);
  fill_bytes(buffer.data(), kGpu, 1, kLarge, stream.view());
  EXPECT_TRUE(holds_only(buffer, 1, stream));
  delay(stream);
  fill_bytes(buffer.data(), kGpu, 3, kLarge, stream.view());
  copy_bytes(buffer.data(), kGpu, sent.data(), Device::cpu(), kLarge, stream.view());
  EXPECT_TRUE(holds_only(buffer, 2, stream));
}

TEST_F(StreamOrder, AGraphOwnsWhatItAllocates) {
  const Stream stream(kGpu);
  const Buffer result(kGpu, 1024);
  const void* listed = Buffer(kGpu, 1024, stream.view()).data();
  Buffer freed_meanwhile(kGpu, kLarge, stream.view());

  check_cuda(cudaStreamBeginCapture(native(stream), cudaStreamCaptureModeGlobal), "capturing");
  {
    const Buffer zeros = Buffer::zeros(kGpu, 1024, stream.view());
    EXPECT_NE(zeros.data(), listed);
    copy_bytes(result.data(), kGpu, zeros.data(), kGpu, 1024, stream.view());
    freed_meanwhile = Buffer();
  }
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t runnable = nullptr;
  check_cuda(cudaStreamEndCapture(native(stream), &graph), "capturing");
  check_cuda(cudaGraphInstantiate(&runnable, graph, 0), "instantiating");
  for (int replay = 0; replay < 2; ++replay) {
    fill_bytes(result.data(), kGpu, 9, 1024, stream.view());
    check_cuda(cudaGraphLaunch(runnable, native(stream)), "replaying");
    EXPECT_TRUE(holds_only(result, 0, stream));
  }
  cudaGraphExecDestroy(runnable);
  cudaGraphDestroy(graph);
}

}  // namespace
}  // namespace nearlight
