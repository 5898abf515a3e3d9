// CUDA copies pageable memory through a pinned buffer with one thread, whose memcpy is several times slower
// than the bus. Here several threads do, each with two pinned chunks: it fills one while the other travels.
#pragma once

#include <cstddef>
#include <cstdint>

#include "nearlight/device.hpp"

namespace nearlight::gpu {

struct HostTransfer {
  enum class Direction : std::uint8_t { upload, download };
  Direction direction = Direction::upload;
  void* to = nullptr;
  const void* from = nullptr;
  std::size_t bytes = 0;
  int device = 0;  ///< the current one
  StreamView stream{};
};

struct StagingTuning {
  std::size_t least_bytes = std::size_t{4} << 20U;  ///< below it, waking the threads costs what they save
  std::size_t chunk_bytes = std::size_t{1} << 20U;  ///< smaller ones leave gaps on the bus
  int threads = 8;
};

/// Makes the transfer as `cudaMemcpyAsync` would, or returns false if that will do as well.
bool staged_copy(const HostTransfer& transfer, const StagingTuning& tuning = {});

}  // namespace nearlight::gpu
