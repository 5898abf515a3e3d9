#include "record/nvml.hpp"

#include <dlfcn.h>

#include <array>
#include <future>
#include <thread>

namespace nearlight::records {
namespace {

// nvml.h is not in every toolkit. Its functions return 0 on success, and its enumerations are ints.
template <typename... Arguments>
bool call(void* library, const char* name, Arguments... arguments) {
  auto* function = reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name));
  return function != nullptr && function(arguments...) == 0;
}

GpuSettings ask(const std::string& bus_id, const std::string& file) {
  GpuSettings found;
  void* library = dlopen(file.c_str(), RTLD_LAZY | RTLD_LOCAL);
  if (library == nullptr || !call(library, "nvmlInit_v2")) return found;
  constexpr unsigned kVersionBytes = 80;
  std::array<char, kVersionBytes + 1> version{};
  if (call(library, "nvmlSystemGetDriverVersion", version.data(), kVersionBytes))
    found.driver = version.data();
  void* gpu = nullptr;
  if (call(library, "nvmlDeviceGetHandleByPciBusId_v2", bus_id.c_str(), &gpu)) {
    unsigned milliwatts = 0;
    if (call(library, "nvmlDeviceGetEnforcedPowerLimit", gpu, &milliwatts) && milliwatts > 0)
      found.power_limit_watts = milliwatts / 1e3;
    int current = 0;
    int pending = 0;
    if (call(library, "nvmlDeviceGetEccMode", gpu, &current, &pending)) found.ecc = current != 0;
  }
  call(library, "nvmlShutdown");
  return found;
}

}  // namespace

GpuSettings read_gpu_settings(const std::string& bus_id, const char* library,
                              std::chrono::milliseconds patience) {
  // After a fault of the GPU, the library can block for ever.
  std::packaged_task<GpuSettings(const std::string&, const std::string&)> question(ask);
  std::future<GpuSettings> answer = question.get_future();
  try {
    std::thread asking(std::move(question), bus_id, std::string(library));
    const bool answered = answer.wait_for(patience) == std::future_status::ready;
    answered ? asking.join() : asking.detach();
    return answered ? answer.get() : GpuSettings();
  } catch (const std::system_error&) {
    return {};
  }
}

}  // namespace nearlight::records
