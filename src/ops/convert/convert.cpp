#include "ops/convert/convert.hpp"

#include <algorithm>

#include "core/half.hpp"
#include "nearlight/runtime.hpp"

namespace nearlight::convert {

void run(const Pairs& pairs, Way way, Device device, [[maybe_unused]] StreamView stream) {
  if (std::ranges::all_of(pairs, [](const Pair& pair) { return pair.count == 0; })) return;
  const DeviceScope scope(device);
#if NEARLIGHT_HAS_CUDA
  if (device.is_cuda()) return gpu::run(pairs, way, stream);
#endif
  for (const auto& [wide, narrow, dtype, count] : pairs) {
    auto* const bits = static_cast<std::uint16_t*>(narrow);
    if (way == Way::widen) {
      std::transform(bits, bits + count, wide, dtype == DType::bf16 ? widen_bfloat16 : widen_float16);
    } else {
      std::transform(wide, wide + count, bits, dtype == DType::bf16 ? narrow_to_bfloat16 : narrow_to_float16);
    }
  }
}

}  // namespace nearlight::convert
