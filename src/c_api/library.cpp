#include "c_api/call.hpp"
#include "nearlight/runtime.hpp"
#include "nearlight/version.hpp"

const char* nearlight_version() { return nearlight::version(); }

int32_t nearlight_built_with_cuda() { return nearlight::built_with_cuda() ? 1 : 0; }

int32_t nearlight_machine_has_nvidia_gpu() {
  bool found = false;
  nearlight::c_api::guarded([&] { found = nearlight::machine_has_nvidia_gpu(); });
  return found ? 1 : 0;
}

int32_t nearlight_cuda_device_count() {
  int count = 0;
  nearlight::c_api::guarded([&] { count = nearlight::cuda_device_count(); });
  return count;
}
