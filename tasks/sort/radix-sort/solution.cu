#include <cub/device/device_radix_sort.cuh>

#include "kit/launch.cuh"

using namespace nearlight::kit;

static void solve(Call& call) {
  const auto keys = call.input<Int32, 1>(0);
  const auto values = call.input<Int32, 1>(1);
  const auto sorted_keys = call.output<Int32, 1>(0);
  const auto sorted_values = call.output<Int32, 1>(1);
  run_algorithm(call, [&](void* scratch, std::size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(scratch, bytes, keys.data, sorted_keys.data, values.data,
                                           sorted_values.data, count_as_int(keys.size()), 0, 32,
                                           cuda_stream(call));
  });
}

NEARLIGHT_ENTRY_WITH_SCRATCH(solve)
