#include <algorithm>
#include <cmath>
#include <span>

#include "core/workspace.hpp"
#include "ops/linalg/medium/medium.hpp"

namespace nearlight::linalg::medium {
namespace {

constexpr std::int64_t kEntriesToReflect = 8192;  // of a block; fewer would not pay for its barriers
constexpr std::int64_t kEntriesToStore = 2048;
constexpr std::int64_t kMostStoringBlocks = 4096;

/// The blocks of one matrix in each launch.
struct Blocks {
  std::int64_t reflecting = 0;
  std::int64_t holding = 0;
  std::int64_t forming = 0;
  std::int64_t rotating = 0;
  std::int64_t vectors = 0;
  std::int64_t entries = 0;
};

/// Blocks that wait for each other get the GPU in proportion to their matrix's work.
class Planner {
 public:
  Planner(Job job, const DeviceProperties& device) : job_(job), device_(device) {}

  void count_in(const Factorization& matrix, std::int64_t copies) {
    const Extents extents(job_.method, matrix);
    all_reflecting_ += static_cast<double>(copies) * reflecting_work(extents);
    all_rotating_ += static_cast<double>(copies) * rotating_work(extents);
  }

  /// After all matrices are counted in. It raises the schedule's limits to this one's needs.
  Blocks place(const Factorization& matrix, Schedule& schedule) const {
    const Extents extents(job_.method, matrix);
    const std::int64_t width = std::max({extents.vectors, extents.rank, 1});
    const std::int64_t entries = std::max(
        extents.height * width, matrix.columns * (job_.method == Method::polar ? matrix.columns : width));
    const std::size_t element_bytes = size_of(job_.dtype);
    const int held = held_columns(element_bytes, extents.height);
    // Pivots need all columns at once. `polar` needs a core that stays scaled, as σ may overflow and H not.
    const bool by_rows = held == 0 || extents.is_rotated(job_.method) || job_.method == Method::polar ||
                         is_hermitian(job_.method);
    const Blocks blocks{
        by_rows ? reflecting_blocks(extents) : 0,
        by_rows ? 0 : share(reflecting_work(extents) / all_reflecting_, 1, ceil_div(extents.rank, held)),
        held == 0 ? 0 : ceil_div(extents.vectors, held),
        rotating_blocks(extents),
        extents.vectors,
        has_vectors(job_.method)
            ? std::clamp<std::int64_t>(entries / kEntriesToStore + 1, 1, kMostStoringBlocks)
            : 1};
    schedule.most_rank = std::max(schedule.most_rank, extents.rank);
    schedule.has_wide = schedule.has_wide || matrix.rows < matrix.columns;
    schedule.has_unheld = schedule.has_unheld || held == 0;
    if (!by_rows) return blocks;
    const std::size_t bytes =
        static_cast<std::size_t>(ceil_div(std::int64_t{extents.height}, blocks.reflecting) *
                                 extents.stride()) *
        element_bytes;
    if (reflecting_bytes(element_bytes) + bytes <= device_.shared_bytes_per_block)
      schedule.panel_bytes = std::max(schedule.panel_bytes, bytes);
    return blocks;
  }

  [[nodiscard]] bool has_small_core(const Factorization& matrix) const {
    return small::is_svd(job_.method) && std::min(matrix.rows, matrix.columns) <= kLargestSmallCore;
  }

  [[nodiscard]] bool has_large_core(const Factorization& matrix) const {
    return small::is_svd(job_.method) && Extents(job_.method, matrix).has_windows();
  }

  [[nodiscard]] std::int64_t reals_in_element() const { return is_complex(job_.dtype) ? 2 : 1; }

  [[nodiscard]] Factorization core_of(const Task& task, std::int64_t index) const {
    const int rank = std::min(task.matrix.rows, task.matrix.columns);
    const Area area(job_.method, size_of(job_.dtype), task.matrix, task.start);
    return {.rows = rank,
            .columns = rank,
            .index = index,
            .a = {area.core, rank, 1},
            .left = {area.left, 1, rank},
            .right = {area.right, rank, 1},
            .values = area.values * reals_in_element()};
  }

  [[nodiscard]] std::int64_t end_of(const Task& task, const Blocks& blocks) const {
    return Area(job_.method, size_of(job_.dtype), task.matrix, task.start)
        .end(Extents(job_.method, task.matrix), blocks.reflecting);
  }

 private:
  static double reflecting_work(const Extents& extents) {
    return 1 + 1.0 * extents.height * extents.rank * extents.rank;
  }

  [[nodiscard]] double rotating_work(const Extents& extents) const {
    return extents.is_rotated(job_.method) ? std::pow(extents.rank, 3) : 0;
  }

  /// Never more than the GPU is sure to run at once.
  [[nodiscard]] std::int64_t share(double part, int blocks_of_multiprocessor, std::int64_t wanted) const {
    const auto fair = static_cast<std::int64_t>(part * blocks_of_multiprocessor * device_.multiprocessors);
    return std::max<std::int64_t>(1, std::min({fair, wanted, std::int64_t{device_.multiprocessors}}));
  }

  [[nodiscard]] std::int64_t reflecting_blocks(const Extents& extents) const {
    if (is_hermitian(job_.method)) return 1;
    // Each block reads every block's sums, which should take no longer than its own rows.
    const auto balanced = static_cast<std::int64_t>(std::sqrt(extents.height / 2.0));
    const std::int64_t filled = ceil_div(std::int64_t{extents.height} * extents.rank, kEntriesToReflect);
    return share(reflecting_work(extents) / all_reflecting_, 1, std::min(balanced, filled));
  }

  [[nodiscard]] std::int64_t rotating_blocks(const Extents& extents) const {
    if (rotating_work(extents) == 0) return 0;
    const std::int64_t pairs = ceil_div(extents.rank, 2 * kGroupColumns);
    const std::int64_t most =
        share(rotating_work(extents) / all_rotating_,
              rotating_blocks_that_fit(size_of(job_.dtype), round_up(extents.rank, kLargestRank / 2)), pairs);
    return ceil_div(pairs, ceil_div(pairs, most));  // the fewest that take as many turns
  }

  Job job_;
  const DeviceProperties& device_;
  double all_reflecting_ = 0;
  double all_rotating_ = 0;
};

constexpr std::array kLaunches{
    std::pair(&Blocks::reflecting, &Schedule::reflecting), std::pair(&Blocks::holding, &Schedule::holding),
    std::pair(&Blocks::forming, &Schedule::forming),       std::pair(&Blocks::rotating, &Schedule::rotating),
    std::pair(&Blocks::vectors, &Schedule::vectors),       std::pair(&Blocks::entries, &Schedule::entries)};

/// About what a wave's areas may take. Only a single matrix gets more.
std::int64_t most_wave_elements(Job job, const DeviceProperties& device) {
  constexpr std::size_t kPartsOfMemory = 32;
  return static_cast<std::int64_t>(device.memory_bytes / kPartsOfMemory / size_of(job.dtype));
}

std::int64_t area_elements(Job job, const Factorization& matrix) {
  return std::max<std::int64_t>(1, Area(job.method, size_of(job.dtype), matrix, 0).exchange);
}

Schedule schedule_wave(Job job, const EqualFactorizations& batch, const DeviceProperties& device) {
  Schedule result{.equal = batch};
  Planner planner(job, device);
  planner.count_in(batch.first, batch.count);
  const Blocks blocks = planner.place(batch.first, result);
  for (const auto& [own, all] : kLaunches)
    result.*all = {
        .blocks = batch.count * blocks.*own, .each = blocks.*own, .most = static_cast<int>(blocks.*own)};
  const std::int64_t step = result.area_elements = planner.end_of({batch.first}, blocks);
  result.areas_bytes = static_cast<std::size_t>(batch.count * step) * size_of(job.dtype);
  const EqualFactorizations cores{batch.count, planner.core_of({batch.first}, 0), step, step,
                                  step,        step * planner.reals_in_element()};
  if (planner.has_small_core(batch.first)) {
    result.equal_cores = cores;
    result.cores_workspace_bytes = small::workspace_bytes(core_job(job), cores, device);
  } else if (planner.has_large_core(batch.first)) {
    result.large_cores = schedule(core_job(job), cores, device);
    result.cores_workspace_bytes = workspace_bytes(result.large_cores);
  }
  return result;
}

void schedule_wave(Job job, std::span<const Factorization> matrices, const DeviceProperties& device,
                   Schedule& result, Tables& tables) {
  result = {.equal = {.count = std::ssize(matrices)}};
  Planner planner(job, device);
  for (const Factorization& matrix : matrices) planner.count_in(matrix, 1);

  std::vector<Task> tasks;
  std::vector<Blocks> blocks;
  std::vector<Factorization> cores;
  std::vector<Factorization> large_cores;
  std::int64_t end = 0;
  for (const Factorization& matrix : matrices) {
    const Task task{matrix, end};
    if (planner.has_small_core(matrix)) cores.push_back(planner.core_of(task, std::ssize(tasks)));
    if (planner.has_large_core(matrix)) large_cores.push_back(planner.core_of(task, std::ssize(tasks)));
    tasks.push_back(task);
    blocks.push_back(planner.place(matrix, result));
    end = planner.end_of(task, blocks.back());
  }
  result.areas_bytes = static_cast<std::size_t>(end) * size_of(job.dtype);
  tables.add(tasks, result.table);
  for (const auto& [own, all] : kLaunches) {
    Shares& shares = result.*all;
    std::vector<std::int64_t> firsts{0};
    for (const Blocks& each : blocks) {
      firsts.push_back(shares.blocks += each.*own);
      shares.most = std::max(shares.most, static_cast<int>(each.*own));
    }
    tables.add(firsts, shares.firsts);
  }
  small::Schedule<Factorization> for_cores = small::schedule(core_job(job), cores, device);
  result.core_groups = std::move(for_cores.groups);
  schedule(core_job(job), std::move(large_cores), device, result.large_cores, tables);
  result.cores_workspace_bytes = std::max(for_cores.workspace_bytes, workspace_bytes(result.large_cores));
  tables.add(for_cores.table, result.core_table);
}

}  // namespace

Waves schedule(Job job, const EqualFactorizations& batch, const DeviceProperties& device) {
  const std::int64_t most =
      std::max<std::int64_t>(1, most_wave_elements(job, device) / area_elements(job, batch.first));
  Waves waves;
  for (std::int64_t done = 0; done < batch.count; done += most) {
    EqualFactorizations part = batch;
    part.first = nth(batch, done);
    part.count = std::min(most, batch.count - done);
    waves.push_back(schedule_wave(job, part, device));
  }
  return waves;
}

void schedule(Job job, std::vector<Factorization> matrices, const DeviceProperties& device, Waves& result,
              Tables& tables) {
  std::ranges::sort(matrices, std::ranges::greater(), [](const Factorization& matrix) {
    return std::pair(std::min(matrix.rows, matrix.columns), largest_extent(matrix));
  });
  std::vector<std::vector<Factorization>> parts;
  std::int64_t room = 0;
  for (const Factorization& matrix : matrices) {
    const std::int64_t elements = area_elements(job, matrix);
    if (elements > room) {
      parts.emplace_back();
      room = most_wave_elements(job, device);
    }
    parts.back().push_back(matrix);
    room -= elements;
  }
  result.resize(parts.size());
  for (std::size_t wave = 0; wave < parts.size(); ++wave)
    schedule_wave(job, parts[wave], device, result[wave], tables);
}

std::size_t workspace_bytes(const Waves& waves) {
  std::size_t bytes = 0;
  for (const Schedule& wave : waves) bytes = std::max(bytes, lay_out(wave, nullptr).bytes);
  return bytes;
}

Memory lay_out(const Schedule& schedule, void* workspace) {
  WorkspaceCarver carver(workspace);
  return {carver.take<Progress>(schedule.equal.count), carver.take<std::int32_t>(schedule.equal.count),
          carver.take_bytes(schedule.cores_workspace_bytes), carver.take_bytes(schedule.areas_bytes),
          carver.used_bytes()};
}

}  // namespace nearlight::linalg::medium
