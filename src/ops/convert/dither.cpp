#include "ops/convert/dither.hpp"

#include "nearlight/runtime.hpp"

namespace nearlight::convert {

void run(const Dither& dither, Device device, [[maybe_unused]] StreamView stream) {
  if (dither.rows == 0 || dither.columns == 0) return;
  const DeviceScope scope(device);
#if NEARLIGHT_HAS_CUDA
  if (device.is_cuda()) return gpu::run(dither, stream);
#endif
  std::int64_t at = 0;
  for (int row = 0; row < dither.rows; ++row) {
    for (int column = 0; column < dither.columns; ++column, ++at)
      dither.total[at] = dither.moved(dither.total[at], dither.weight[at], row, column);
  }
}

}  // namespace nearlight::convert
