// A thread turns 16 flags into two bytes, kTurns times, with all its loads in flight at once.
#include "kit/launch.cuh"

using namespace nearlight::kit;

namespace {

constexpr int kThreads = 256;
constexpr int kTurns = 4;
constexpr int kFlagsPerLoad = 16;

// The product has the word's four flags side by side in bits 24 to 27, and no two of its terms meet.
__device__ unsigned four_bits(unsigned flags) { return (flags * 0x01020408U) >> 24U; }

__global__ void __launch_bounds__(kThreads) pack_kernel(Array<bool, 1> flags, Array<std::uint8_t, 1> packed) {
  const Index loads = flags.size() / kFlagsPerLoad;
  const Index first = (Index{blockIdx.x} * kThreads * kTurns) + threadIdx.x;
  uint4 words[kTurns] = {};
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const Index at = first + (turn * kThreads);
    if (at < loads) words[turn] = reinterpret_cast<const uint4*>(flags.data)[at];
  }
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const Index at = first + (turn * kThreads);
    const uint4 word = words[turn];
    const unsigned bits = four_bits(word.x) | (four_bits(word.y) << 4U) | (four_bits(word.z) << 8U) |
                          (four_bits(word.w) << 12U);
    if (at < loads) reinterpret_cast<std::uint16_t*>(packed.data)[at] = static_cast<std::uint16_t>(bits);
  }
  // At most two bytes are left.
  if (const Index byte = (2 * loads) + first; byte < packed.size()) {
    unsigned bits = 0;
    for (Index at = 8 * byte; at < 8 * (byte + 1) && at < flags.size(); ++at)
      bits |= (flags[at] ? 1U : 0U) << (at % 8);
    packed[byte] = static_cast<std::uint8_t>(bits);
  }
}

void solve(Call& call) {
  const auto flags = call.input<bool, 1>(0);
  const Index blocks = nearlight::ceil_div(flags.size(), kThreads * kTurns * kFlagsPerLoad);
  launch(call, pack_kernel, blocks, kThreads, flags, call.output<std::uint8_t, 1>(0));
}

}  // namespace

NEARLIGHT_ENTRY(solve)
