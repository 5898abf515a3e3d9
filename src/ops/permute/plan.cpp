#include "ops/permute/plan.hpp"

#include <algorithm>
#include <bit>
#include <climits>
#include <numeric>

namespace nearlight::permutation {
namespace {

constexpr int kVector = TiledPlan::kVectorBytes;
constexpr int kBankedBytes = 128;
constexpr int kLongestPeriod = 1 << TiledPlan::kMostPeriodAxes;

using AxisSet = std::uint64_t;
constexpr AxisSet only(int axis) { return AxisSet{1} << axis; }

/// The axes that make up a side's contiguous run.
struct Run {
  AxisSet axes = 0;
  int last = 0;
  int period = 1;
};

struct Tuning {
  std::int64_t tile_bytes = 0;
  double aspect = 1;                         ///< see `grow_tile`
  int skew_bytes = TiledPlan::kSectorBytes;  ///< writing part of a sector makes L2 read the rest
};

class TilePlanner {
 public:
  TilePlanner(const Layout& layout, const Tuning& tuning)
      : layout_(layout),
        tuning_(tuning),
        by_source_(source_order(layout)),
        tile_(grow_tile(layout, by_source_, tuning.tile_bytes / layout.width, tuning.aspect)),
        box_(tile_) {
    std::iota(by_destination_.begin(), by_destination_.end(), 0);
    source_run_ = find_run(by_source_, &Axis::from_stride, INT_MAX);
    destination_run_ = find_run(by_destination_, &Axis::to_stride, kLongestPeriod);
  }

  /// False if the box and its tables do not fit in shared memory.
  bool plan(TiledPlan& plan) {
    plan = {.to = layout_.to, .from = layout_.from, .from_end = layout_.width, .width = layout_.width};
    for (const Axis& axis : layout_.used_axes()) {
      (axis.from_stride < 0 ? plan.from_begin : plan.from_end) += (axis.extent - 1) * axis.from_stride;
    }
    plan_grid(plan);
    plan_skew(plan);
    plan_box(plan);
    const int rows = rows_beside(source_run_) + rows_beside(destination_run_);
    const int offsets = destination_run_.period + kVector;
    plan.shared_bytes = plan.box_bytes + (rows * TiledPlan::kRowEntryBytes) + (offsets * int{sizeof(int)});
    if (plan.shared_bytes > TiledPlan::kMostSharedBytes) return false;
    // Neighbouring rows of one side are close on the other, and so in shared memory.
    plan.source = side(source_run_, by_destination_, &Axis::from_stride);
    plan.destination = side(destination_run_, by_source_, &Axis::to_stride);
    plan_stores(plan);
    plan.swizzle_shift = best_swizzle(plan);
    return true;
  }

  [[nodiscard]] bool rows_split_sectors() const {
    return !rows_are_aligned(layout_.to, destination_run_, &Axis::to_stride, TiledPlan::kSectorBytes);
  }

 private:
  using Stride = std::int64_t Axis::*;

  [[nodiscard]] bool is_whole(int axis) const { return tile_[axis] == layout_.axes[axis].extent; }
  [[nodiscard]] bool is_cut(int axis) const { return tile_[axis] > 1 && !is_whole(axis); }
  [[nodiscard]] bool is_row_axis(int axis, const Run& run) const {
    return tile_[axis] > 1 && (run.axes & only(axis)) == 0;
  }
  [[nodiscard]] int bytes_of(const Run& run, const TileExtents& extents) const {
    return run.period * static_cast<int>(extents[run.last]) * layout_.width;
  }

  [[nodiscard]] Run find_run(const AxisOrder& order, Stride stride, int longest_period) const {
    Run run{.axes = only(order[0]), .last = order[0]};
    for (int place = 1; place < layout_.rank && is_whole(run.last); ++place) {
      const int axis = order[place];
      const int period = run.period * static_cast<int>(tile_[run.last]);
      if (tile_[axis] == 1 || period > longest_period || layout_.axes[axis].*stride != period * layout_.width)
        break;
      run = {run.axes | only(axis), axis, period};
    }
    return run;
  }

  /// Whether every row of every tile starts at a multiple of `bytes`.
  [[nodiscard]] bool rows_are_aligned(const void* start, const Run& run, Stride stride, int bytes) const {
    auto bits = reinterpret_cast<std::intptr_t>(start);
    for (int axis = 0; axis < layout_.rank; ++axis) {
      if ((run.axes & only(axis)) == 0) bits |= layout_.axes[axis].*stride;
    }
    if (!is_whole(run.last)) bits |= bytes_of(run, tile_) | bytes_of(run, box_);
    return bits % bytes == 0;
  }

  [[nodiscard]] int rows_beside(const Run& run) const {
    int rows = 1;
    for (int axis = 0; axis < layout_.rank; ++axis)
      rows *= is_row_axis(axis, run) ? static_cast<int>(box_[axis]) : 1;
    return rows;
  }

  // Tiles that run at the same time continue each other's runs on both sides, which suits DRAM's pages and
  // lets L2 serve the sectors that two of them read.
  void plan_grid(TiledPlan& plan) {
    const auto tiles_along = [&](int axis) { return ceil_div(layout_.axes[axis].extent, tile_[axis]); };
    AxisSet placed = 0;
    const auto next_in = [&](const AxisOrder& order) {
      for (int place = 0; place < layout_.rank; ++place) {
        if (!is_whole(order[place]) && (placed & only(order[place])) == 0) return order[place];
      }
      return -1;
    };
    if (next_in(by_source_) < 0) return;
    const bool source_first = tiles_along(next_in(by_source_)) < tiles_along(next_in(by_destination_));
    for (int slot = 0;; ++slot) {
      const int axis = next_in((slot % 2 == 0) == source_first ? by_source_ : by_destination_);
      if (axis < 0) return;
      placed |= only(axis);
      const auto& [extent, to_stride, from_stride] = layout_.axes[axis];
      plan.grid[slot] = {SmallDivisor::of(tiles_along(axis)), to_stride * tile_[axis],
                         from_stride * tile_[axis]};
      plan.tiles *= plan.grid[slot].tiles.value;
      plan.grid_rank = std::max(plan.grid_rank, slot + 1);
      if (slot < TiledPlan::kCuts) {
        plan.cuts[slot] = {static_cast<int>(extent), static_cast<int>(tile_[axis])};
        cut_axes_[slot] = axis;
      }
    }
  }

  void plan_skew(TiledPlan& plan) {
    const Run& run = destination_run_;
    const int bytes = tuning_.skew_bytes;
    if (bytes <= layout_.width || !is_cut(run.last) ||
        rows_are_aligned(layout_.to, run, &Axis::to_stride, bytes))
      return;
    const int halo = ceil_div((bytes / layout_.width) - 1, run.period);
    if (4 * halo > tile_[run.last]) return;  // it would cost more than it saves
    plan.skew_mask = bytes - 1;
    plan.halo = halo;
    plan.halo_from_stride = layout_.axes[run.last].from_stride;
    box_[run.last] += halo;
  }

  // Each pitch equals its stride modulo 16, so a byte keeps its place in a vector whatever the alignment.
  void plan_box(TiledPlan& plan) {
    const bool aligned = rows_are_aligned(layout_.from, source_run_, &Axis::from_stride, kVector);
    const int slack = aligned ? 0 : kVector - 1;
    int span = bytes_of(source_run_, box_);
    plan.loads_per_row = SmallDivisor::of(ceil_div(span + (aligned ? 0 : kVector - layout_.width), kVector));
    for (int axis = 0; axis < layout_.rank; ++axis) {
      const std::int64_t stride = layout_.axes[axis].from_stride;
      if ((source_run_.axes & only(axis)) != 0) pitch_[axis] = static_cast<int>(stride);
      if (!is_row_axis(axis, source_run_)) continue;
      pitch_[axis] = span + slack + static_cast<int>((stride - span - slack) & (kVector - 1));
      span += pitch_[axis] * static_cast<int>(box_[axis] - 1);
    }
    plan.box_bytes = round_up(span + slack, kBankedBytes);
  }

  [[nodiscard]] TiledPlan::BoxAxis box_axis(int axis, Stride stride) const {
    const auto cut = static_cast<int>(std::ranges::find(cut_axes_, axis) - cut_axes_.begin());
    return {SmallDivisor::of(box_[axis]), cut, pitch_[axis], layout_.axes[axis].*stride};
  }

  [[nodiscard]] TiledPlan::Side side(const Run& run, const AxisOrder& order, Stride stride) const {
    TiledPlan::Side side{
        .run_axis = box_axis(run.last, stride), .period = run.period, .rows = rows_beside(run)};
    for (int place = 0; place < layout_.rank; ++place) {
      if (is_row_axis(order[place], run)) side.row_axes.at(side.rank++) = box_axis(order[place], stride);
    }
    return side;
  }

  void plan_stores(TiledPlan& plan) const {
    const Run& run = destination_run_;
    plan.period = SmallDivisor::of(run.period);
    for (int axis = 0; axis < run.last; ++axis)
      plan.period_axes.at(plan.period_rank++) = box_axis(axis, &Axis::to_stride);

    const int boundary = std::max(plan.skew_mask + 1, TiledPlan::kSectorBytes);
    const bool aligned = rows_are_aligned(layout_.to, run, &Axis::to_stride, boundary) && plan.halo == 0;
    const int vectors = ceil_div(bytes_of(run, tile_) + (aligned ? 0 : boundary - layout_.width), kVector);
    plan.segment_shift = std::min<int>(std::bit_width(static_cast<unsigned>(vectors - 1)), 3);
    plan.segments = SmallDivisor::of(ceil_div(vectors, 1 << plan.segment_shift));
    // A segment's eight threads gather from eight vectors of shared memory, and the band from all their
    // banks.
    const int rows = plan.destination.rows;
    const int band = std::min(kVector / layout_.width, 4);
    plan.band = SmallDivisor::of(rows < 2 * band ? rows : band);
    plan.stores = (round_up(rows, plan.band.value) * plan.segments.value) << plan.segment_shift;
  }

  /// Tries each swizzle on the first words that the threads of a row's first segments gather.
  static int best_swizzle(const TiledPlan& plan) {
    constexpr int kSegment = kBankedBytes / kVector;
    constexpr int kNoSwizzle = 24;
    std::array<std::uint32_t, 4 * kSegment> offsets{};
    const int threads = std::min<int>(offsets.size(), plan.segments.value * kSegment);
    for (int thread = 0; thread < threads; ++thread)
      offsets[thread] = offset_in_run(plan, thread * kVector / plan.width);
    const auto conflicts = [&](int shift) {
      int total = 0;
      for (int first = 0; first < threads; first += kSegment) {
        std::array<int, kSegment> hits{};
        for (int thread = first; thread < first + kSegment; ++thread) {
          ++hits[swizzled(offsets[thread], shift) / kVector % kSegment];
        }
        total += std::ranges::max(hits);
      }
      return total;
    };
    return std::ranges::min({kNoSwizzle, 3, 4, 5, 6, 7, 8, 9}, {}, conflicts);
  }

  const Layout& layout_;
  Tuning tuning_;
  AxisOrder by_destination_{};
  AxisOrder by_source_;
  TileExtents tile_;
  TileExtents box_;  // the tile with its halo
  Run source_run_;
  Run destination_run_;
  std::array<int, TiledPlan::kCuts> cut_axes_{-1, -1};
  std::array<int, kMostAxes> pitch_{};
};

}  // namespace

DirectPlan plan_direct(const Layout& layout) {
  DirectPlan plan{.to = layout.to,
                  .from = layout.from,
                  .width = layout.width,
                  .words = static_cast<std::uint32_t>(layout.words())};
  for (const Axis& axis : layout.used_axes()) {
    plan.axes.at(plan.rank++) = {SmallDivisor::of(axis.extent), axis.to_stride, axis.from_stride};
  }
  return plan;
}

bool can_tile(const Layout& layout) {
  const auto is_contiguous = [&](const Axis& axis) { return axis.from_stride == layout.width; };
  return layout.rank > 0 && layout.axes[0].to_stride == layout.width &&
         std::ranges::any_of(layout.used_axes(), is_contiguous);
}

bool should_tile(const Layout& layout) {
  constexpr std::int64_t kFewestWords = 1 << 15;  // fewer take no longer than the launch
  constexpr std::int64_t kLongRunBytes = 256;
  if (layout.words() < kFewestWords || !can_tile(layout)) return false;
  const Axis& inner = layout.axes[0];
  return inner.from_stride != layout.width || layout.width < kWidestWord ||
         inner.extent * layout.width < kLongRunBytes;
}

TiledPlan plan_tiled(const Layout& layout, const DeviceProperties& device) {
  constexpr std::int64_t kLargestTileBytes =
      32 << 10;  // runs have 256 bytes or more, and four to six blocks fit
  constexpr std::int64_t kSmallestTileBytes = 4 << 10;
  constexpr int kFewestTilesPerMultiprocessor = 4;
  constexpr int kLineBytes = 128;
  const std::int64_t share =
      layout.words() * layout.width / (kFewestTilesPerMultiprocessor * device.multiprocessors);
  for (Tuning tuning{std::clamp(share, kSmallestTileBytes, kLargestTileBytes)};; tuning.tile_bytes /= 2) {
    TilePlanner planner(layout, tuning);
    TiledPlan plan;
    if (!planner.plan(plan)) continue;
    if (!planner.rows_split_sectors()) return plan;
    // Cuts at whole lines are better still, if their halo fits. Without a halo, longer rows have fewer ends.
    if (plan.halo > 0) {
      tuning.skew_bytes = kLineBytes;
    } else {
      tuning.aspect = 4;
    }
    TiledPlan better;
    return TilePlanner(layout, tuning).plan(better) && better.halo >= plan.halo ? better : plan;
  }
}

}  // namespace nearlight::permutation
