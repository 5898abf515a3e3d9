// CUB's algorithms, called as its manual shows. suite.py compiles this for the GPU at hand. Each function is
// named after its task and takes that task's tensors, then one spare int. With null `scratch` it only sets
// `bytes`.
#include <cstdint>
#include <cub/device/device_histogram.cuh>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_run_length_encode.cuh>
#include <cub/device/device_scan.cuh>
#include <cub/device/device_select.cuh>

extern "C" {

int prefix_sum(void* scratch, size_t* bytes, int* const* tensors, int count, cudaStream_t stream) {
  return cub::DeviceScan::ExclusiveSum(scratch, *bytes, tensors[0], tensors[1], count, stream);
}

int histogram(void* scratch, size_t* bytes, int* const* tensors, int count, cudaStream_t stream) {
  const auto* samples = reinterpret_cast<const std::uint8_t*>(tensors[0]);
  return cub::DeviceHistogram::HistogramEven(scratch, *bytes, samples, tensors[1], 257, 0, 256, count,
                                             stream);
}

int radix_sort(void* scratch, size_t* bytes, int* const* tensors, int count, cudaStream_t stream) {
  return cub::DeviceRadixSort::SortPairs(scratch, *bytes, tensors[0], tensors[2], tensors[1], tensors[3],
                                         count, 0, 32, stream);
}

int compaction(void* scratch, size_t* bytes, int* const* tensors, int count, cudaStream_t stream) {
  const auto* keep = reinterpret_cast<const bool*>(tensors[1]);
  return cub::DeviceSelect::Flagged(scratch, *bytes, tensors[0], keep, tensors[2], tensors[3], count, stream);
}

int run_length_encode(void* scratch, size_t* bytes, int* const* tensors, int count, cudaStream_t stream) {
  return cub::DeviceRunLengthEncode::Encode(scratch, *bytes, tensors[0], tensors[1], tensors[2], tensors[3],
                                            count, stream);
}
}
