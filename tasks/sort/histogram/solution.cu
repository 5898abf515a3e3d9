#include <cub/device/device_histogram.cuh>

#include "kit/launch.cuh"

using namespace nearlight::kit;

static void solve(Call& call) {
  const auto samples = call.input<std::uint8_t, 1>(0);
  const auto counts = call.output<Int32, 1>(0);
  constexpr int kBins = 256;
  run_algorithm(call, [&](void* scratch, std::size_t& bytes) {
    return cub::DeviceHistogram::HistogramEven(scratch, bytes, samples.data, counts.data, kBins + 1, 0, kBins,
                                               count_as_int(samples.size()), cuda_stream(call));
  });
}

NEARLIGHT_ENTRY_WITH_SCRATCH(solve)
