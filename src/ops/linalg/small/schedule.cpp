#include <algorithm>
#include <bit>

#include "core/host_device.hpp"
#include "ops/linalg/small/layout.hpp"

namespace nearlight::linalg::small {
namespace {

constexpr int kWarpThreads = 32;

/// An odd number of packs spreads a row over the banks.
int stride_of(int rows, int element_bytes) {
  const int pack = kPackBytes / element_bytes;
  return (ceil_div(rows, pack) | 1) * pack;
}

/// Extents up to 8, 16, 32, 64, 128 and so on are a class each.
int class_of(const Group& group) {
  return std::bit_width(static_cast<unsigned>(std::max({group.rows, group.columns, 8}) - 1));
}

/// Sorts the largest first, and gives each class a launch. A class of at most `few` joins the one before it,
/// since idle threads then cost less than a launch.
template <class Item, class AsGroup>
Schedule<Item> in_classes(std::vector<Item> items, std::int64_t few, const AsGroup& as_group) {
  std::ranges::sort(items, std::greater{}, [&](const Item& item) {
    const Group shape = as_group(item);
    return std::pair(class_of(shape), shape.rows * shape.columns);
  });
  std::vector<Group> groups;
  const auto join_last = [&](const Group& more) {
    Group& last = groups.back();
    last = {last.first, last.count + more.count, std::max(last.rows, more.rows),
            std::max(last.columns, more.columns)};
  };
  for (auto first = items.begin(); first != items.end();) {
    const int size_class = class_of(as_group(*first));
    const auto end = std::find_if(first, items.end(),
                                  [&](const Item& item) { return class_of(as_group(item)) != size_class; });
    if (groups.empty() || end - first > few) groups.push_back({.first = first - items.begin()});
    for (; first != end; ++first) join_last(as_group(*first));
  }
  return {.table = std::move(items), .groups = std::move(groups)};
}

/// Classes go by A's size alone, since right-hand sides come a few at a time.
template <class Item>
Schedule<Item> in_crews(Job job, std::span<const Item> items, const DeviceProperties& device) {
  // A small matrix that joined a large one's launch would take a panel of that size.
  const bool are_small =
      std::ranges::all_of(items, [](const Item& item) { return item.rows <= kLargestExtent; });
  auto result =
      in_classes(std::vector(items.begin(), items.end()), are_small ? device.multiprocessors / 4 : 0,
                 [](const Item& item) { return Group{.count = 1, .rows = item.rows, .columns = 1}; });
  for (Group& group : result.groups) {
    group.columns =
        std::ranges::max(std::span(result.table).subspan(group.first, group.count), {}, &Item::columns)
            .columns;
    result.workspace_bytes += crew_layout_of(job, group, device).workspace_bytes();
  }
  return result;
}

}  // namespace

Group group_of(Job job, std::int64_t count, const Factorization& matrix) {
  const bool flips = is_svd(job.method) && matrix.rows < matrix.columns;
  return {.count = count,
          .rows = flips ? matrix.columns : matrix.rows,
          .columns = flips ? matrix.rows : matrix.columns};
}

Layout layout_of(Job job, const Group& group, const DeviceProperties& device) {
  const bool is_squared = job.method == Method::qr_complete || job.method == Method::svd_full;
  const int columns = is_squared ? std::max(group.rows, group.columns) : group.columns;
  Layout layout{.lanes = group.rows <= 8 ? kFewLanes : kFullLanes,
                .most_rows = group.rows,
                .most_steps = std::min(group.rows, columns)};
  const int warp_slots = kWarpThreads / layout.lanes;
  const int pairs = std::max(1, ceil_div(columns, 2));
  layout.slots = pairs < warp_slots ? static_cast<int>(std::bit_ceil(static_cast<unsigned>(pairs)))
                                    : round_up(pairs, warp_slots);
  layout.teams = std::max(1, warp_slots / layout.slots);

  const int element_bytes = static_cast<int>(size_of(job.dtype));
  layout.team_shared_bytes = round_up(kHeaderBytes + columns * note_bytes(element_bytes), kPackBytes);
  const auto place = [&](int rows, int panel_columns) {
    const int column_bytes = stride_of(rows, element_bytes) * element_bytes;
    const int bytes = panel_columns * column_bytes;
    const bool fits = layout.shared_bytes() + static_cast<std::size_t>(layout.teams) * bytes <=
                      device.shared_bytes_per_block;
    int& used = fits ? layout.team_shared_bytes : layout.block_workspace_bytes;
    const PanelLayout panel{column_bytes / element_bytes, used, fits};
    used += bytes;
    return panel;
  };
  // Rotations read the triangle twice, so it has the first call on shared memory.
  if (is_svd(job.method)) layout.triangle = place(group.columns, group.columns);
  if (job.method == Method::eigh || job.method == Method::eigvalsh)
    layout.triangle = place(kTridiagonalBytes / element_bytes, columns);
  layout.matrix = place(group.rows, columns);

  // Blocks go on to further matrices, which bounds the workspace and keeps it in L2.
  const std::int64_t most_blocks = layout.block_workspace_bytes > 0 ? device.multiprocessors : 1 << 30;
  layout.blocks = std::min(ceil_div(group.count, layout.teams), most_blocks);
  return layout;
}

bool takes_a_thread_each(Job job, const EqualFactorizations& batch) {
  const auto [rank, longer] = std::minmax(batch.first.rows, batch.first.columns);
  return is_svd(job.method) && (job.method != Method::svd_full || rank == longer) &&
         (job.dtype == DType::f32 || job.dtype == DType::f64) && rank > 0 && longer <= kLargestTinyExtent &&
         batch.count >= kLeastTinyCount;
}

CrewLayout crew_layout_of(Job job, const Group& group, const DeviceProperties& device) {
  constexpr int kLeastSides = 32;
  constexpr int kSideEntries = 4096;
  constexpr std::int64_t kEntriesOfAThread = 32;
  constexpr std::size_t kAmpleWorkspace = std::size_t{1} << 30U;
  const int element_bytes = static_cast<int>(size_of(job.dtype));
  const int rows = round_up(std::max(group.rows, 1), kStepColumns);
  CrewLayout layout{.most_rows = rows,
                    .most_sides = job.method == Method::cholesky ? 0 : group.columns,
                    .stride = stride_of(rows, element_bytes)};
  layout.sides =
      round_up(std::min(layout.most_sides, std::max(kLeastSides, kSideEntries / rows)), kStepColumns);
  const std::int64_t wanted =
      std::max<std::int64_t>(rows, std::int64_t{rows} * std::max(rows, layout.sides) / kEntriesOfAThread);
  layout.threads = static_cast<int>(
      std::bit_ceil(static_cast<unsigned>(std::min<std::int64_t>(wanted, kMostCrewThreads))));
  layout.crews = std::max(1, kWarpThreads / layout.threads);
  layout.panel_bytes = (static_cast<std::size_t>(rows) + layout.sides) * layout.stride * element_bytes +
                       2 * sizeof(int) * rows;
  if (job.method == Method::cholesky)
    layout.panel_bytes = static_cast<std::size_t>(rows) *
                         (layout.stride + kStepColumns - (rows - kStepColumns) / 2) * element_bytes;
  layout.is_shared = layout.shared_bytes() <= device.shared_bytes_per_block;
  // Registers allow only one full crew on a multiprocessor, which would idle while that loads and waits.
  if (layout.threads == kMostCrewThreads && layout.is_shared && group.count > device.multiprocessors &&
      2 * layout.shared_bytes() < device.shared_bytes_per_block)
    layout.threads /= 2;
  const std::size_t most_blocks =
      layout.is_shared
          ? 1U << 30U
          : std::clamp<std::size_t>(kAmpleWorkspace / layout.panel_bytes, 1, device.multiprocessors);
  layout.blocks = std::min(ceil_div(group.count, layout.crews), static_cast<std::int64_t>(most_blocks));
  return layout;
}

Schedule<Product> schedule(std::span<const Product> products, const DeviceProperties& device) {
  std::vector<Product> items(products.begin(), products.end());
  std::erase_if(items, [](const Product& product) { return product.rows == 0 || product.columns == 0; });
  return in_classes(std::move(items), std::int64_t{4} * device.multiprocessors, [](const Product& product) {
    return Group{.count = 1, .rows = product.rows, .columns = product.columns};
  });
}

Schedule<Factorization> schedule(Job job, std::span<const Factorization> matrices,
                                 const DeviceProperties& device) {
  if (eliminates(job.method)) return in_crews(job, matrices, device);
  // Empty matrices stay, since they too get a status.
  auto result = in_classes(std::vector(matrices.begin(), matrices.end()), device.multiprocessors / 4,
                           [&](const Factorization& matrix) { return group_of(job, 1, matrix); });
  for (const Group& group : result.groups)
    result.workspace_bytes += layout_of(job, group, device).workspace_bytes();
  return result;
}

std::size_t workspace_bytes(Job job, const EqualFactorizations& batch, const DeviceProperties& device) {
  const Group group = group_of(job, batch.count, batch.first);
  return eliminates(job.method) ? crew_layout_of(job, group, device).workspace_bytes()
                                : layout_of(job, group, device).workspace_bytes();
}

Schedule<System> schedule(Job job, std::span<const System> systems, const DeviceProperties& device) {
  return in_crews(job, systems, device);
}

std::size_t workspace_bytes(Job job, const EqualSystems& batch, const DeviceProperties& device) {
  return crew_layout_of(job, {0, batch.count, batch.first.rows, batch.first.columns}, device)
      .workspace_bytes();
}

}  // namespace nearlight::linalg::small
