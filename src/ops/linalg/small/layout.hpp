// How a factorization's threads and memory are laid out.
//
// A team of threads takes a matrix, and keeps it column by column in a panel. The team has a slot for every
// two columns, and a slot's lanes share those columns' rows in packs of 16 bytes. Small teams share a warp.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/linalg/small/small.hpp"

namespace nearlight::linalg::small {

inline constexpr int kPackBytes = 16;
/// Eight packs fill the banks of shared memory, so such a slot has no conflicts wherever its column starts.
inline constexpr int kFullLanes = 8;
inline constexpr int kFewLanes = 2;
inline constexpr int kMostTeamThreads = kFullLanes * kLargestExtent / 2;
inline constexpr int kHeaderBytes = 16;
/// What eigh keeps for each column of its tridiagonal matrix, always in shared memory.
inline constexpr int kTridiagonalBytes = 80;

/// What a team keeps for each column, beside the panels.
constexpr int note_bytes(int element_bytes) { return element_bytes == 16 ? 48 : 40; }

struct PanelLayout {
  int stride = 0;  ///< elements from column to column
  int offset = 0;  ///< bytes into the team's shared memory or workspace
  bool is_shared = true;
};

struct Layout {
  int lanes = 0;
  int slots = 0;
  int teams = 0;  ///< in a block
  int most_rows = 0;
  int most_steps = 0;
  PanelLayout matrix{};
  PanelLayout triangle{};  ///< the SVD's Rᴴ, or eigh's tridiagonal matrix
  int team_shared_bytes = 0;
  int block_workspace_bytes = 0;  ///< for panels that shared memory cannot hold
  std::int64_t blocks = 0;

  [[nodiscard]] int threads() const { return teams * slots * lanes; }
  [[nodiscard]] std::size_t shared_bytes() const {
    return static_cast<std::size_t>(teams) * team_shared_bytes;
  }
  [[nodiscard]] std::size_t workspace_bytes() const {
    return static_cast<std::size_t>(blocks) * block_workspace_bytes;
  }
};

/// `count` matrices of this shape as a group. The SVD works on a wide matrix's adjoint.
Group group_of(Job job, std::int64_t count, const Factorization& matrix);

Layout layout_of(Job job, const Group& group, const DeviceProperties& device);

inline constexpr int kLargestTinyExtent = 4;
/// From here on, a thread for each matrix keeps every multiprocessor of a large GPU busy.
inline constexpr std::int64_t kLeastTinyCount = std::int64_t{1} << 15U;

/// Whether each matrix gets a single thread, and no team.
bool takes_a_thread_each(Job job, const EqualFactorizations& batch);

/// Elimination takes this many columns a step.
inline constexpr int kStepColumns = 4;
inline constexpr int kMostCrewThreads = 512;

/// In elimination a crew of threads takes a matrix. Its panel has A's columns, then `sides` right-hand sides
/// at a time, and then two integers for each row. Small crews share a warp.
struct CrewLayout {
  int threads = 0;
  int crews = 0;  ///< in a block
  int most_rows = 0;
  int most_sides = 0;
  int sides = 0;
  int stride = 0;
  bool is_shared = true;  ///< or else the panel lies in the workspace
  std::size_t panel_bytes = 0;
  std::int64_t blocks = 0;

  [[nodiscard]] std::size_t shared_bytes() const {
    return static_cast<std::size_t>(crews) * (kHeaderBytes + (is_shared ? panel_bytes : 0));
  }
  [[nodiscard]] std::size_t workspace_bytes() const {
    return is_shared ? 0 : static_cast<std::size_t>(blocks) * panel_bytes;
  }
};

/// For a solver, the group's columns are the right-hand sides.
CrewLayout crew_layout_of(Job job, const Group& group, const DeviceProperties& device);

}  // namespace nearlight::linalg::small
