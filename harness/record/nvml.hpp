#pragma once

#include <chrono>
#include <optional>
#include <string>

namespace nearlight::records {

struct GpuSettings {
  std::string driver{};
  std::optional<double> power_limit_watts{};
  std::optional<bool> ecc{};
};

/// Asks the driver's management library about the GPU at this PCI address. A run must not be lost to it: if
/// it is missing, refuses or does not answer in time, the settings are absent.
GpuSettings read_gpu_settings(const std::string& bus_id, const char* library = "libnvidia-ml.so.1",
                              std::chrono::milliseconds patience = std::chrono::seconds(5));

}  // namespace nearlight::records
