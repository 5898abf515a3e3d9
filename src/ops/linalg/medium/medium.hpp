// Nearlight's own kernels for matrices over 128 × 128 (96 × 96 for eigh) whose shorter side is at most 512.
// Schedules are host arithmetic and exist in every build; `factorize` exists only with CUDA. It neither
// allocates nor waits.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ops/linalg/batch.hpp"
#include "ops/linalg/medium/task.hpp"
#include "ops/linalg/tables.hpp"

namespace nearlight::linalg::medium {

/// A row's number and a grid's threads add up within 32 bits.
inline constexpr std::int32_t kLargestHeight = 1 << 30;

/// Above this, divide and conquer is faster than the QR sweeps of small/.
inline constexpr std::int32_t kLargestSweptSize = 96;

inline bool takes(Job job, const Factorization& matrix) {
  const bool is_large = is_hermitian(job.method) ? matrix.rows > kLargestSweptSize : !is_small(matrix);
  return is_large && !small::eliminates(job.method) &&
         std::min(matrix.rows, matrix.columns) <= kLargestRank && largest_extent(matrix) <= kLargestHeight;
}

/// Whether cuSOLVER's blocked QR is faster, as it passes less often over a matrix that stays in global
/// memory. Windows keep up with it to a point. It counts entries in 32 bits.
inline bool is_outrun(Job job, const Factorization& matrix) {
  constexpr std::int64_t kMostEntries = 1 << 30;
  constexpr std::size_t kMostWindowedBytes = std::size_t{128} << 20U;
  const Extents extents(job.method, matrix);
  const std::int64_t entries = std::int64_t{matrix.rows} * extents.vectors;
  if (extents.has_windows() && static_cast<std::size_t>(entries) <= kMostWindowedBytes / size_of(job.dtype))
    return false;
  return is_qr(job.method) && held_columns(size_of(job.dtype), matrix.rows) == 0 &&
         matrix.columns > kLargestSmallCore && entries <= kMostEntries;
}

struct Schedule {
  EqualFactorizations equal{};  ///< with a table, only its count matters
  std::int64_t area_elements = 0;
  const Task* table = nullptr;

  Shares reflecting{};  ///< by rows
  Shares holding{};     ///< or by columns
  Shares forming{};     ///< a block for each group of the basis' columns
  Shares rotating{};    ///< the cores that are not small
  Shares vectors{};     ///< a block for each
  Shares entries{};
  int most_rank = 0;
  bool has_wide = false;
  bool has_unheld = false;      ///< columns that no block's registers hold
  std::size_t panel_bytes = 0;  ///< of the most rows that a block reflects in shared memory

  EqualFactorizations equal_cores{};  ///< the small ones
  std::vector<small::Group> core_groups{};
  const Factorization* core_table = nullptr;
  std::vector<Schedule> large_cores{};  ///< the waves of those that are neither small nor rotated

  std::size_t cores_workspace_bytes = 0;
  std::size_t areas_bytes = 0;
};

/// Parts of a batch that follow one another in one workspace, which so does not grow with the batch.
using Waves = std::vector<Schedule>;

struct Memory {
  Progress* progress = nullptr;
  std::int32_t* core_status = nullptr;
  void* for_cores = nullptr;
  void* areas = nullptr;
  std::size_t bytes = 0;
};

/// What the kernel that reflects keeps in shared memory, beside its rows.
constexpr std::size_t reflecting_bytes(std::size_t element_bytes) {
  return kLargestRank * (6 * element_bytes + 4) + 1024;
}

Waves schedule(Job job, const EqualFactorizations& batch, const DeviceProperties& device);

/// `result` must stay in place until the tables are uploaded.
void schedule(Job job, std::vector<Factorization> matrices, const DeviceProperties& device, Waves& result,
              Tables& tables);

/// Without a workspace it only counts.
Memory lay_out(const Schedule& schedule, void* workspace);

std::size_t workspace_bytes(const Waves& waves);

void factorize(Job job, const Waves& waves, const FactorizationOperands& operands,
               const DeviceProperties& device, const Context& context);

/// What is done to a core that is not rotated.
inline Job core_job(Job job) {
  return {has_vectors(job.method) ? Method::svd : Method::svdvals, job.dtype, job.most_sweeps};
}

}  // namespace nearlight::linalg::medium
