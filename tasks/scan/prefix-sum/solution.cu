#include <cub/device/device_scan.cuh>

#include "kit/launch.cuh"

using namespace nearlight::kit;

static void solve(Call& call) {
  const auto counts = call.input<Int32, 1>(0);
  const auto offsets = call.output<Int32, 1>(0);
  run_algorithm(call, [&](void* scratch, std::size_t& bytes) {
    return cub::DeviceScan::ExclusiveSum(scratch, bytes, counts.data, offsets.data,
                                         count_as_int(counts.size()), cuda_stream(call));
  });
}

NEARLIGHT_ENTRY_WITH_SCRATCH(solve)
