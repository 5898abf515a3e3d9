#pragma once

#include <vector>

#include "nearlight/device.hpp"

namespace nearlight::test {

/// The GPUs that plans are tested against.
inline std::vector<DeviceProperties> gpus() {
  const auto gpu = [](const char* name, int capability, int multiprocessors, std::size_t shared_kib) {
    return DeviceProperties{.kind = DeviceKind::cuda,
                            .name = name,
                            .compute_capability = capability,
                            .multiprocessors = multiprocessors,
                            .shared_bytes_per_block = (shared_kib - 1) << 10U,
                            .shared_bytes_per_multiprocessor = shared_kib << 10U};
  };
  return {gpu("A100", 80, 108, 164), gpu("H100", 90, 132, 228), gpu("B200", 100, 148, 228),
          gpu("RTX 3060", 86, 28, 100)};
}

}  // namespace nearlight::test
