// Warps and blocks of a cluster working together through shared memory (sm_90). Addresses are shared ones.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace nearlight::ptx {

/// The halves of a barrier over the cluster. It publishes counters, and nothing else.
__device__ inline void arrive_at_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
__device__ inline void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

/// The whole barrier, after which all that each thread did before it has taken effect.
__device__ inline void meet_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

__device__ inline int rank_in_cluster() {
  int rank = 0;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

__device__ inline int cluster_size() {
  int blocks = 0;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(blocks));
  return blocks;
}

/// True in one lane of the warp, always the same. Behind any other test, each of that lane's copies costs a
/// loop over the lanes, of about 100 cycles.
__device__ inline bool is_elected() {
  int elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

/// Barrier `name`, from 1 to 15, opens once `threads` have come to it. Those that only arrive go on at once.
__device__ inline void meet(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}
__device__ inline void arrive(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

/// Where the block of this rank has what this block has at `address`.
__device__ inline std::uint32_t in_block(int rank, std::uint32_t address) {
  std::uint32_t mapped = 0;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// A counter is an mbarrier. A phase ends once all its arrivals, and the bytes that they expect, have come.

__device__ inline void start_counter(std::uint32_t counter, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(counter), "r"(arrivals) : "memory");
}

/// Must follow `start_counter` before a copy or another block may use the counter.
__device__ inline void publish_counters() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ inline void arrive_expecting(std::uint32_t counter, std::uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(counter), "r"(bytes)
               : "memory");
}

__device__ inline void arrive_in_block(int rank, std::uint32_t counter) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(rank, counter)) : "memory");
}

/// Phases count from 0, and phase -1 has always ended.
__device__ inline void wait_for_phase(std::uint32_t counter, int phase) {
  asm volatile(
      "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }" ::"r"(
          counter),
      "r"(phase & 1)
      : "memory");
}

/// Writes to a block of the cluster and counts the bytes there. Both addresses come from `in_block`.
__device__ inline void send(std::uint32_t to, float4 value, std::uint32_t counter) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
          to),
      "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(counter)
      : "memory");
}

__device__ inline void send(std::uint32_t to, float value, std::uint32_t counter) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(to),
               "f"(value), "r"(counter)
               : "memory");
}

/// Starts copying the box at these coordinates of the tensor that `map` describes, and counts its bytes.
__device__ inline void copy_box(std::uint32_t to, const void* map, int3 at, std::uint32_t counter) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], "
      "[%5];" ::"r"(to),
      "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(counter)
      : "memory");
}

/// The same into both blocks of a cluster of two, at the same addresses.
__device__ inline void copy_box_to_pair(std::uint32_t to, const void* map, int3 at, std::uint32_t counter) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], "
      "[%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(counter), "h"(std::uint16_t{3})
      : "memory");
}

/// The same for plain bytes, in multiples of 16.
__device__ inline void copy_run(std::uint32_t to, const void* from, std::uint32_t bytes,
                                std::uint32_t counter) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
      "l"(from), "r"(bytes), "r"(counter)
      : "memory");
}

/// Starts storing a box. What lies outside the tensor is dropped.
__device__ inline void store_box(const void* map, int3 at, std::uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4]; "
      "cp.async.bulk.commit_group;" ::"l"(map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(from)
      : "memory");
}

/// Waits until all but the last `Pending` of this thread's stores of boxes have read their shared memory.
template <int Pending = 0>
__device__ void wait_for_stores_to_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

/// Keeps later copies from overtaking this thread's loads from shared memory. A barrier alone does not.
__device__ inline void finish_reads() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// Lets `broadcast` see what this thread has stored to global memory.
__device__ inline void publish_to_copies() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

/// Starts copying global memory to each of the cluster's blocks, and counts the bytes in each.
template <int Blocks>
__device__ void broadcast(std::uint32_t to, const void* from, std::uint32_t bytes, std::uint32_t counter) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, "
      "[%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(counter), "n"((1 << Blocks) - 1)
      : "memory");
}

}  // namespace nearlight::ptx
