#include <cub/device/device_run_length_encode.cuh>

#include "kit/launch.cuh"

using namespace nearlight::kit;

static void solve(Call& call) {
  const auto keys = call.input<Int32, 1>(0);
  const auto values = call.output<Int32, 1>(0);
  const auto lengths = call.output<Int32, 1>(1);
  Int32* const runs = call.scratch<Int32>(1).data;
  run_algorithm(call, [&](void* scratch, std::size_t& bytes) {
    return cub::DeviceRunLengthEncode::Encode(scratch, bytes, keys.data, values.data, lengths.data, runs,
                                              count_as_int(keys.size()), cuda_stream(call));
  });
}

NEARLIGHT_ENTRY_WITH_SCRATCH(solve)
