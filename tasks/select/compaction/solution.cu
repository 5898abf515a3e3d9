#include <cub/device/device_select.cuh>

#include "kit/launch.cuh"

using namespace nearlight::kit;

static void solve(Call& call) {
  const auto values = call.input<Int32, 1>(0);
  const auto keep = call.input<bool, 1>(1);
  const auto kept = call.output<Int32, 1>(0);
  Int32* const count = call.scratch<Int32>(1).data;
  run_algorithm(call, [&](void* scratch, std::size_t& bytes) {
    return cub::DeviceSelect::Flagged(scratch, bytes, values.data, keep.data, kept.data, count, values.size(),
                                      cuda_stream(call));
  });
}

NEARLIGHT_ENTRY_WITH_SCRATCH(solve)
