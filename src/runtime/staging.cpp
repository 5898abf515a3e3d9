#include "runtime/staging.hpp"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <exception>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "runtime/cuda_status.hpp"
#include "runtime/gpu.hpp"
#include "runtime/per_device.hpp"

namespace nearlight::gpu {
namespace {

constexpr const char* kAction = "copying between the host and the GPU";
constexpr std::size_t kSlotsPerThread = 2;

struct Slot {
  std::byte* memory = nullptr;
  cudaEvent_t travelled = nullptr;  // follows the latest copy to or from `memory`
};

/// A GPU's pinned chunks. Pinning is slow, so they are kept.
struct Ring {
  std::mutex in_use;
  std::byte* memory = nullptr;
  std::size_t chunk_bytes = 0;
  std::vector<Slot> slots;
  std::uint64_t latest_stream_id = 0;

  [[nodiscard]] bool is_idle() const {
    return std::ranges::all_of(
        slots, [](const Slot& slot) { return cudaEventQuery(slot.travelled) == cudaSuccess; });
  }

  /// False if the system will not pin that much.
  bool provide(std::size_t slot_count, std::size_t bytes) {
    if (memory != nullptr && slots.size() >= slot_count && chunk_bytes == bytes) return true;
    for (const Slot& slot : slots) check_cuda(cudaEventSynchronize(slot.travelled), kAction);
    if (memory != nullptr) check_cuda(cudaFreeHost(std::exchange(memory, nullptr)), kAction);
    while (slots.size() < slot_count) {
      Slot slot;
      check_cuda(cudaEventCreateWithFlags(&slot.travelled, cudaEventDisableTiming), kAction);
      slots.push_back(slot);
    }
    void* pinned = nullptr;
    if (cudaMallocHost(&pinned, slots.size() * bytes) != cudaSuccess) {
      cudaGetLastError();
      return false;
    }
    memory = static_cast<std::byte*>(pinned);
    chunk_bytes = bytes;
    for (std::size_t index = 0; index < slots.size(); ++index) slots[index].memory = memory + (index * bytes);
    return true;
  }
};

/// A transfer whose chunks the threads take in turn.
class Job {
 public:
  Job(const HostTransfer& transfer, std::size_t chunk_bytes)
      : transfer_(transfer), chunk_bytes_(chunk_bytes) {}

  void work(const Slot* slots) {
    check_cuda(cudaSetDevice(transfer_.device), kAction);
    if (transfer_.direction == HostTransfer::Direction::upload) {
      upload(slots);
    } else {
      download(slots);
    }
  }

 private:
  struct Chunk {
    std::byte* to = nullptr;
    const std::byte* from = nullptr;
    std::size_t bytes = 0;
  };

  Chunk next_chunk() {
    const std::size_t at = next_.fetch_add(chunk_bytes_);
    if (at >= transfer_.bytes) return {};
    return {static_cast<std::byte*>(transfer_.to) + at, static_cast<const std::byte*>(transfer_.from) + at,
            std::min(chunk_bytes_, transfer_.bytes - at)};
  }

  void send(void* to, const void* from, std::size_t bytes, const Slot& slot) const {
    copy(to, from, bytes, transfer_.stream);
    check_cuda(cudaEventRecord(slot.travelled, static_cast<cudaStream_t>(transfer_.stream.handle)), kAction);
  }

  void upload(const Slot* slots) {
    for (std::size_t turn = 0;; ++turn) {
      const Chunk chunk = next_chunk();
      if (chunk.bytes == 0) return;
      const Slot& slot = slots[turn % kSlotsPerThread];
      check_cuda(cudaEventSynchronize(slot.travelled), kAction);
      std::memcpy(slot.memory, chunk.from, chunk.bytes);
      send(chunk.to, slot.memory, chunk.bytes, slot);
    }
  }

  // A thread asks for its next chunk only once the last has come, so that the first chunks reach all threads.
  void download(const Slot* slots) {
    const auto request = [&](const Slot& slot) {
      const Chunk chunk = next_chunk();
      if (chunk.bytes != 0) send(slot.memory, chunk.from, chunk.bytes, slot);
      return chunk;
    };
    Chunk coming = request(slots[0]);
    for (std::size_t turn = 0; coming.bytes != 0; ++turn) {
      const Slot& slot = slots[turn % kSlotsPerThread];
      check_cuda(cudaEventSynchronize(slot.travelled), kAction);
      const Chunk come = std::exchange(coming, request(slots[(turn + 1) % kSlotsPerThread]));
      std::memcpy(come.to, slot.memory, come.bytes);
    }
  }

  HostTransfer transfer_;
  std::size_t chunk_bytes_;
  std::atomic<std::size_t> next_ = 0;
};

bool is_pageable(const void* address) {
  cudaPointerAttributes attributes{};
  check_cuda(cudaPointerGetAttributes(&attributes, address), kAction);
  return attributes.type == cudaMemoryTypeUnregistered;
}

}  // namespace

bool staged_copy(const HostTransfer& transfer, const StagingTuning& tuning) {
  // Each thread means a stream of its own by cudaStreamPerThread.
  if (transfer.bytes < tuning.least_bytes || transfer.stream.handle == cudaStreamPerThread) return false;
  const int threads = omp_in_parallel() != 0 ? 1 : std::min(tuning.threads, omp_get_max_threads());
  const std::optional<std::uint64_t> id = stream_id(transfer.stream);
  const bool upload = transfer.direction == HostTransfer::Direction::upload;
  if (threads < 2 || !id || !is_pageable(upload ? transfer.from : transfer.to)) return false;

  static PerDevice<std::unique_ptr<Ring>> rings;
  Ring& ring = *rings.get(transfer.device, [] { return std::make_unique<Ring>(); });
  // A stream must never wait for another, which may itself be waiting for anything.
  const std::unique_lock lock(ring.in_use, std::try_to_lock);
  if (!lock || (ring.latest_stream_id != *id && !ring.is_idle())) return false;
  if (!ring.provide(threads * kSlotsPerThread, tuning.chunk_bytes)) return false;
  ring.latest_stream_id = *id;

  Job job(transfer, tuning.chunk_bytes);
  std::exception_ptr failure;
#pragma omp parallel num_threads(threads)
  try {
    job.work(&ring.slots[omp_get_thread_num() * kSlotsPerThread]);
  } catch (...) {
#pragma omp critical(nearlight_staging)
    failure = std::current_exception();
  }
  if (failure) std::rethrow_exception(failure);
  return true;
}

}  // namespace nearlight::gpu
