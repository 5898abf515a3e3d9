// What the two kernels are told. Planning is host arithmetic, and nothing of it is kept.
#pragma once

#include <array>
#include <cstdint>

#include "core/small_divisor.hpp"
#include "nearlight/device.hpp"
#include "ops/permute/layout.hpp"

namespace nearlight::permutation {

/// Larger copies are halved first, so that kernels count in 32 bits. It also bounds their rank.
inline constexpr int kMostKernelAxes = 30;
inline constexpr std::int64_t kMostKernelWords = std::int64_t{1} << kMostKernelAxes;

/// Each thread finds the addresses of its own words.
struct DirectPlan {
  struct Digit {
    SmallDivisor extent{};
    std::int64_t to_stride = 0;
    std::int64_t from_stride = 0;
  };

  std::byte* to = nullptr;
  const std::byte* from = nullptr;  ///< null to write `pattern`
  Pattern pattern{};
  int width = 1;
  int rank = 0;
  std::uint32_t words = 0;
  std::array<Digit, kMostKernelAxes> axes{};
};

DirectPlan plan_direct(const Layout& layout);

/// Each block moves a box through shared memory. On either side the box is a set of rows, each a contiguous
/// run that may span several axes.
struct TiledPlan {
  static constexpr int kVectorBytes = 16;
  static constexpr int kSectorBytes = 32;
  static constexpr int kRowEntryBytes = 16;
  static constexpr int kMostSharedBytes = 48 << 10;
  static constexpr int kMostRowAxes = 11;  // more would not leave room for the rows' entries
  static constexpr int kMostPeriodAxes = 8;

  /// The first two axes of the grid may be cut into pieces longer than 1.
  static constexpr int kCuts = 2;
  static constexpr int kUncut = kCuts;

  struct GridAxis {
    SmallDivisor tiles{};
    std::int64_t to_step = 0;
    std::int64_t from_step = 0;
  };

  struct Cut {
    int extent = 1;
    int piece = 1;
  };

  struct BoxAxis {
    SmallDivisor extent{};
    int cut = kUncut;
    int pitch = 0;  ///< in shared memory
    std::int64_t stride = 0;
  };

  struct Side {
    BoxAxis run_axis{};  ///< the run's last; all before it are whole
    int period = 1;      ///< the words in one step along it
    int rows = 1;
    int rank = 0;
    std::array<BoxAxis, kMostRowAxes> row_axes{};
  };

  std::byte* to = nullptr;
  const std::byte* from = nullptr;
  std::int64_t from_begin = 0;  ///< the source's span, which loads of whole vectors must not leave
  std::int64_t from_end = 0;
  int width = 1;

  std::uint32_t tiles = 1;
  int grid_rank = kCuts;
  std::array<Cut, kCuts> cuts{};
  std::array<GridAxis, kCuts + kMostKernelAxes> grid{};

  /// Where a cut would split a sector of the destination, each row's cut moves back to a multiple of
  /// `skew_mask + 1` bytes, and the box starts `halo` steps early on the run's axis.
  int skew_mask = 0;
  int halo = 0;
  std::int64_t halo_from_stride = 0;

  Side source{};
  SmallDivisor loads_per_row{};

  Side destination{};
  SmallDivisor period{};
  int period_rank = 0;
  std::array<BoxAxis, kMostPeriodAxes> period_axes{};

  /// 2^segment_shift threads store neighbouring vectors; then come `band` rows, the row's other segments, and
  /// the other bands.
  int segment_shift = 0;
  SmallDivisor band{};
  SmallDivisor segments{};
  std::uint32_t stores = 0;

  int swizzle_shift = 0;
  int box_bytes = 0;  ///< the tables of rows and of the period's offsets follow the box
  int shared_bytes = 0;
};

/// Where byte `at` of the box lies: its vector is moved within 128 bytes, to spread a column over the banks.
NEARLIGHT_HOST_DEVICE constexpr std::uint32_t swizzled(std::uint32_t at, int shift) {
  return at ^ ((at >> shift) & 0x70U);
}

/// How far word `position` of a destination's run lies from word 0 in the box.
NEARLIGHT_HOST_DEVICE constexpr std::uint32_t offset_in_run(const TiledPlan& plan, std::uint32_t position) {
  std::uint32_t offset = 0;
  for (int axis = 0; axis < plan.period_rank; ++axis) {
    offset += plan.period_axes[axis].extent.split(position) * plan.period_axes[axis].pitch;
  }
  return offset + (position * plan.destination.run_axis.pitch);
}

/// Whether tiles can be used: each side has an axis on which words are contiguous.
bool can_tile(const Layout& layout);

/// Whether they pay.
bool should_tile(const Layout& layout);

TiledPlan plan_tiled(const Layout& layout, const DeviceProperties& device);

}  // namespace nearlight::permutation
