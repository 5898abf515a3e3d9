// TMA brings a warpgroup of the hidden role its 64 hidden channels of Z, and at first of W2.
// Loads through L1 would not do: so little of it is left that they would hold up every other access.
#pragma once

#include <cuda.h>

#include "ops/convnext/hopper/worker.cuh"

namespace nearlight::convnext::hopper {

/// Both tensors as [sample, row, hidden channel]. Rows beyond a sample read as zero.
struct TensorMaps {
  CUtensorMap expanded;
  CUtensorMap project_weight;
};

/// There are two places for Z. Pass 1 takes turns so that its last tile is in place 0, which pass 2 keeps.
class Slabs {
 public:
  __device__ Slabs(const Worker& worker, const TensorMaps& maps)
      : worker_(worker), maps_(maps), warpgroup_(Worker::warp() / 4 % 2) {}

  [[nodiscard]] __device__ int warpgroup() const { return warpgroup_; }
  [[nodiscard]] __device__ Slab& project_weight() const { return worker_.panels.project_weight[warpgroup_]; }
  [[nodiscard]] __device__ Slab& at(int place) const {
    return (place == 0 ? worker_.panels.expanded : worker_.panels.spare_expanded)[warpgroup_];
  }

  /// Starts the first tile, and W2: half of it in the other place, and half where its low parts will be.
  __device__ void start() const {
    Worker::let_leader([&] {
      const int place = (worker_.tiles() - 1) % 2;
      ptx::start_counter(counter(0), 1);
      ptx::start_counter(counter(1), 1);
      ptx::publish_counters();
      ptx::arrive_expecting(counter(1 - place), 2 * sizeof(Slab));
      copy(at(1 - place), maps_.project_weight, 0, 0, 1 - place);
      copy(project_weight(), maps_.project_weight, 0, kTileTokens, 1 - place);
      start_tile(place, 0);
    });
  }

  __device__ void wait(int place) {
    ptx::wait_for_phase(counter(place), static_cast<int>(phases_ >> place));
    phases_ ^= 1U << place;
  }

  /// Frees the places that the warpgroup has read. What was read must have been used by then, or
  /// `ptx::finish_reads` called.
  __device__ void meet() const { ptx::meet(kSlabFree + warpgroup_, kWarpgroup); }

  /// Starts another tile into a free place, if the worker has that tile.
  __device__ void refill(int place, int number) const {
    if (static_cast<unsigned>(number) < worker_.tiles())
      Worker::let_leader([&] { start_tile(place, number); });
  }

  __device__ static Octet read(const Slab& slab, int step) {
    return read_transposed(slab.boxes[0], sizeof(slab.boxes[0]), step);
  }

 private:
  [[nodiscard]] __device__ std::uint32_t counter(int place) const {
    return ptx::shared_address(&worker_.signals.slab_full[warpgroup_][place]);
  }

  __device__ void copy(Slab& to, const CUtensorMap& map, int sample, int row, int place) const {
#pragma unroll
    for (int box = 0; box < 2; ++box) {
      const int column = Worker::slice() * kSliceHidden + (warpgroup_ * 2 + box) * Slab::kBoxColumns;
      ptx::copy_box(ptx::shared_address(to.boxes[box]), &map, {column, row, sample}, counter(place));
    }
  }

  __device__ void start_tile(int place, int number) const {
    const Tile tile = worker_.tile(number);
    ptx::arrive_expecting(counter(place), sizeof(Slab));
    copy(at(place), maps_.expanded, tile.sample, tile.start, place);
  }

  const Worker& worker_;
  const TensorMaps& maps_;
  int warpgroup_;
  unsigned phases_ = 0;  // a bit for each place
};

}  // namespace nearlight::convnext::hopper
