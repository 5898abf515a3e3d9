#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace nearlight {

enum class DeviceKind : std::uint8_t { cpu, cuda };

struct Device {
  DeviceKind kind = DeviceKind::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {DeviceKind::cuda, index}; }
  [[nodiscard]] constexpr bool is_cuda() const { return kind == DeviceKind::cuda; }
  friend constexpr bool operator==(Device, Device) = default;
};

/// "cpu" or "cuda:N".
std::string to_string(Device device);

/// What a plan needs to know of a device. It is plain data, so plans are tested without the hardware.
struct DeviceProperties {
  DeviceKind kind = DeviceKind::cpu;
  std::string name;
  int compute_capability = 0;  ///< 90 for sm_90; 0 on a CPU
  int multiprocessors = 0;     ///< logical cores on a CPU
  std::size_t shared_bytes_per_block = 0;
  std::size_t shared_bytes_per_multiprocessor = 0;
  std::size_t last_level_cache_bytes = 0;
  std::size_t memory_bytes = 0;
};

/// A `cudaStream_t` that is not owned. The default is CUDA's default stream; the CPU ignores it.
struct StreamView {
  void* handle = nullptr;
};

/// Where an operation runs and the scratch memory that it may overwrite. The workspace lives on the
/// tensors' device, is aligned to `kWorkspaceAlignment`, and need not be initialised.
struct Context {
  StreamView stream{};
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
};

inline constexpr std::size_t kWorkspaceAlignment = 16;

}  // namespace nearlight
