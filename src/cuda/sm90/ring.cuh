// A ring of stages in shared memory, which one thread fills with TMA and whole warps read. The two blocks of
// a cluster go round in step, and may fill parts of each other's stages.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/grid_dependency.cuh"
#include "cuda/sm90/panel.cuh"

namespace nearlight::cuda::sm90 {

inline constexpr std::size_t kMostSharedBytes = std::size_t{227} << 10U;

template <class StageType, int Count>
struct Stages {
  using Stage = StageType;
  static constexpr int kCount = Count;

  Stage stages[Count];
  std::uint64_t full[Count];
  std::uint64_t free[Count];

  /// One thread calls it, before `Roles::begin`. `readers` are the warps of a block that read each stage.
  __device__ void start(int readers) {
    for (int i = 0; i < Count; ++i) {
      ptx::start_counter(ptx::shared_address(&full[i]), 1);
      ptx::start_counter(ptx::shared_address(&free[i]), readers * ptx::cluster_size());
    }
  }
};

/// One side's place in the ring.
template <class Storage>
class Ring {
 public:
  using Stage = typename Storage::Stage;

  __device__ explicit Ring(Storage& storage) : storage_(&storage) {}

  __device__ void advance() {
    if (++index_ < Storage::kCount) return;
    index_ = 0;
    ++lap_;
  }

  __device__ void advance(int stages) {
    lap_ += (index_ + stages) / Storage::kCount;
    index_ = (index_ + stages) % Storage::kCount;
  }

  /// Waits until the stage is free in every block of the cluster. `bytes` must then land in it.
  __device__ Stage& claim(std::uint32_t bytes) const {
    ptx::wait_for_phase(ptx::shared_address(&storage_->free[index_]), lap_ - 1);
    ptx::arrive_expecting(counter(), bytes);
    return storage_->stages[index_];
  }

  [[nodiscard]] __device__ std::uint32_t counter() const {
    return ptx::shared_address(&storage_->full[index_]);
  }

  __device__ void load(std::uint32_t to, const CUtensorMap& map, int3 at) const {
    ptx::copy_box(to, &map, at, counter());
  }

  /// For a box that every block of the cluster wants. They take such boxes in turn.
  __device__ void load_shared(std::uint32_t to, const CUtensorMap& map, int3 at, int turn) const {
    if (ptx::cluster_size() == 1) {
      load(to, map, at);
    } else if (ptx::rank_in_cluster() == turn % 2) {
      ptx::copy_box_to_pair(to, &map, at, counter());
    }
  }

  /// Loads two boxes that lie `rows_apart`. If the cluster's other block wants the same, each loads one for
  /// both.
  __device__ void load_halves(std::uint32_t to, const CUtensorMap& map, int3 at, int rows_apart,
                              bool is_shared) const {
    if (is_shared) {
      const int first_row = ptx::rank_in_cluster() * rows_apart;
      ptx::copy_box_to_pair(to + first_row * kRowBytes, &map, {at.x, at.y + first_row, at.z}, counter());
    } else {
      load(to, map, at);
      load(to + rows_apart * kRowBytes, map, {at.x, at.y + rows_apart, at.z});
    }
  }

  [[nodiscard]] __device__ const Stage& wait() const {
    ptx::wait_for_phase(counter(), lap_);
    return stage();
  }

  /// Once the warp has waited for it.
  [[nodiscard]] __device__ const Stage& stage() const { return storage_->stages[index_]; }

  /// A warp calls it once its products have read the stage, and it has used what it loaded from there.
  __device__ void release() const {
    __syncwarp();
    if (lane_index() < ptx::cluster_size())
      ptx::arrive_in_block(lane_index(), ptx::shared_address(&storage_->free[index_]));
  }

 private:
  Storage* storage_;
  int index_ = 0;
  int lap_ = 0;
};

/// A block whose last warpgroup gives its registers to the `Groups` that multiply.
template <int Groups>
struct Roles {
  static constexpr int kThreads = (Groups + 1) * kWarpgroup;
  static constexpr int kWarps = Groups * kWarpgroupWarps;
  static constexpr int kAtLaunch = 65536 / kThreads / 8 * 8;
  static constexpr int kFeeding = Groups == 2 ? 24 : 32;
  static constexpr int kMultiplying = ((Groups + 1) * kAtLaunch - kFeeding) / Groups / 8 * 8;

  /// Waits for the previous kernel, and publishes the counters that this block has started.
  __device__ static void begin() {
    ptx::publish_counters();
    __syncthreads();
    ptx::arrive_at_cluster();
    ptx::wait_for_cluster();
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
  }

  /// One thread calls `feed()`, and each of the other warpgroups `multiply(its index)`.
  template <class Feed, class Multiply>
  __device__ static void run(const Feed& feed, const Multiply& multiply) {
    if (const int group = warpgroup_index(); group == Groups) {
      ptx::set_registers<kFeeding, kAtLaunch>();
      if (leads_group()) feed();
      end();
    } else {
      ptx::set_registers<kMultiplying, kAtLaunch>();
      multiply(group);
      end();
    }
  }

  template <class Storage>
  static Launch launch(const char* name, StreamView stream, int blocks, int cluster_blocks) {
    static_assert(sizeof(Storage) <= kMostSharedBytes);
    return {name, stream, blocks, kThreads, sizeof(Storage), Start::early, sizeof(Storage), cluster_blocks};
  }

 private:
  // A block must outlast the other's writes to its counters.
  __device__ static void end() {
    __syncwarp();
    ptx::meet_cluster();
  }
};

/// The launch's shared memory. The kernel must declare none of its own, which would shift it.
template <class Storage>
__device__ Storage& aligned_storage() {
  extern __shared__ __align__(1024) std::byte panel_shared[];
  return *reinterpret_cast<Storage*>(panel_shared);
}

}  // namespace nearlight::cuda::sm90
