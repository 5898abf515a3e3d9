#include "nearlight/device.hpp"

namespace nearlight {

std::string to_string(Device device) {
  return device.is_cuda() ? "cuda:" + std::to_string(device.index) : "cpu";
}

}  // namespace nearlight
