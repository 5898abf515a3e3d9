#include <algorithm>
#include <vector>

#include "nearlight/runtime.hpp"
#include "runtime/cuda_status.hpp"
#include "task/check/code_differences.hpp"
#include "task/check/tally.hpp"

namespace nearlight::harness {
namespace {

constexpr int kThreads = 128;  // each has a tally in shared memory

__global__ void __launch_bounds__(kThreads) tally_blocks(Comparison comparison, Tally* partials) {
  __shared__ Tally tallies[kThreads];
  Tally own{};
  const std::int64_t step = std::int64_t{gridDim.x} * kThreads;
  for (std::int64_t at = (blockIdx.x * kThreads) + threadIdx.x; at < comparison.elements; at += step) {
    own.add(comparison, at);
  }
  tallies[threadIdx.x] = own;
  for (unsigned half = kThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) tallies[threadIdx.x].merge(tallies[threadIdx.x + half]);
  }
  if (threadIdx.x == 0) partials[blockIdx.x] = tallies[0];
}

using Word = unsigned long long;  // what atomicMin takes

__global__ void __launch_bounds__(kThreads)
    find_difference(const Word* a, const Word* b, Word count, Word* first) {
  const Word step = Word{gridDim.x} * kThreads;
  for (Word at = (blockIdx.x * kThreads) + threadIdx.x; at < count; at += step) {
    if (a[at] == b[at]) continue;
    atomicMin(first, at);
    return;
  }
}

struct CodeCounts {
  Word references[256];
  Word differences;
};

__global__ void __launch_bounds__(kThreads)
    list_code_differences(CodeArrays codes, CodeCounts* counts, CodeDifference* list, Word room) {
  __shared__ unsigned references[256];
  for (unsigned code = threadIdx.x; code < 256; code += kThreads) references[code] = 0;
  __syncthreads();
  const std::int64_t step = std::int64_t{gridDim.x} * kThreads;
  for (std::int64_t at = (blockIdx.x * kThreads) + threadIdx.x; at < codes.elements; at += step) {
    const std::uint8_t found = code_at(codes.found, codes.bits, at);
    const std::uint8_t wanted = code_at(codes.wanted, codes.bits, at);
    if (found == wanted && codes.held != nullptr && found == code_at(codes.held, codes.bits, at)) continue;
    atomicAdd(&references[wanted], 1U);
    if (found == wanted) continue;
    if (const Word place = atomicAdd(&counts->differences, 1); place < room)
      list[place] = {at, found, wanted};
  }
  __syncthreads();
  for (unsigned code = threadIdx.x; code < 256; code += kThreads) {
    if (references[code] > 0) atomicAdd(&counts->references[code], Word{references[code]});
  }
}

}  // namespace

std::optional<CodeDifferences> find_code_differences(const CodeArrays& codes, Device gpu, StreamView stream) {
  auto* const native = static_cast<cudaStream_t>(stream.handle);
  const Word room = (codes.elements / 32) + 4096;
  const Buffer memory(gpu, sizeof(CodeCounts) + (room * sizeof(CodeDifference)));
  auto* const on_gpu = static_cast<CodeCounts*>(memory.data());
  auto* const list = reinterpret_cast<CodeDifference*>(on_gpu + 1);
  const auto bring = [&](void* to, const void* from, std::size_t bytes) {
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, native), "fetching a comparison");
    check_cuda(cudaStreamSynchronize(native), "comparing codes");
  };
  check_cuda(cudaMemsetAsync(on_gpu, 0, sizeof(CodeCounts), native), "starting a comparison");
  const auto blocks = static_cast<unsigned>(std::clamp<std::int64_t>(codes.elements / kThreads, 1, 8192));
  list_code_differences<<<blocks, kThreads, 0, native>>>(codes, on_gpu, list, room);
  check_cuda(cudaGetLastError(), "starting a comparison");
  CodeCounts counts{};
  bring(&counts, on_gpu, sizeof(counts));
  if (counts.differences > room) return std::nullopt;
  CodeDifferences found{{}, std::vector<CodeDifference>(counts.differences)};
  std::copy_n(counts.references, found.references.size(), found.references.begin());
  if (!found.list.empty()) bring(found.list.data(), list, found.list.size() * sizeof(CodeDifference));
  return found;
}

std::size_t first_difference_on_gpu(const void* a, const void* b, std::size_t bytes, void* scratch,
                                    StreamView stream) {
  auto* const native = static_cast<cudaStream_t>(stream.handle);
  const Word count = bytes / sizeof(Word);
  check_cuda(cudaMemsetAsync(scratch, 0xFF, sizeof(Word), native), "starting a comparison");
  const auto blocks = static_cast<unsigned>(std::clamp<Word>(count / kThreads, 1, 8192));
  find_difference<<<blocks, kThreads, 0, native>>>(static_cast<const Word*>(a), static_cast<const Word*>(b),
                                                   count, static_cast<Word*>(scratch));
  check_cuda(cudaGetLastError(), "starting a comparison");
  Word first = 0;
  check_cuda(cudaMemcpyAsync(&first, scratch, sizeof(first), cudaMemcpyDeviceToHost, native),
             "fetching a comparison");
  check_cuda(cudaStreamSynchronize(native), "comparing inputs");
  return first < count ? first * sizeof(Word) : bytes;
}

Tally tally_on_gpu(const Comparison& comparison, void* partials, StreamView stream) {
  auto* const native = static_cast<cudaStream_t>(stream.handle);
  const auto blocks =
      static_cast<unsigned>(std::clamp<std::int64_t>(comparison.elements / kThreads, 1, kMostPartialTallies));
  tally_blocks<<<blocks, kThreads, 0, native>>>(comparison, static_cast<Tally*>(partials));
  check_cuda(cudaGetLastError(), "starting a comparison");
  std::vector<Tally> parts(blocks);
  check_cuda(cudaMemcpyAsync(parts.data(), partials, blocks * sizeof(Tally), cudaMemcpyDeviceToHost, native),
             "fetching a comparison");
  check_cuda(cudaStreamSynchronize(native), "comparing results");
  Tally total{};
  for (const Tally& part : parts) total.merge(part);
  return total;
}

}  // namespace nearlight::harness
