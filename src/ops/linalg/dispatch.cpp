#include "ops/linalg/dispatch.hpp"

#include <algorithm>
#include <map>

#include "ops/linalg/cpu/cpu.hpp"
#include "ops/linalg/tables.hpp"
#include "ops/linalg/vendor/vendor.hpp"
#include "runtime/gpu.hpp"

namespace nearlight::linalg {
namespace {

// Without CUDA no GPU passes the checks, and the GPU's back ends are not linked.
constexpr bool kHasCuda = NEARLIGHT_HAS_CUDA;

/// Whether the kernels of small/ take it.
template <class Item>
bool goes_to_small(Job job, const Item& item) {
  return is_small(item) || small::eliminates(job.method);
}

/// Shares the items out in a batch that has its device, and must stay in place until the tables are uploaded.
template <class Item, class Scheduler>
void share_out(std::vector<Item> items, RaggedBatch<Item>& batch, Tables& tables,
               const Scheduler& schedule_of, Job job = {}) {
  if (!batch.device.is_cuda()) {
    batch.one_by_one = std::move(items);
    return;
  }
  const auto large =
      std::ranges::partition(items, [&](const Item& item) { return goes_to_small(job, item); });
  batch.one_by_one.assign(large.begin(), large.end());
  std::ranges::sort(batch.one_by_one, std::ranges::greater(),
                    [](const Item& item) { return std::int64_t{item.rows} * item.columns; });
  items.erase(large.begin(), large.end());
  if (items.empty()) return;

  small::Schedule<Item> schedule = schedule_of(items);
  batch.groups = std::move(schedule.groups);
  batch.workspace_bytes = schedule.workspace_bytes;
  tables.add(schedule.table, batch.table);
}

template <class Item, class Scheduler>
RaggedBatch<Item> split(std::vector<Item> items, Device device, std::optional<StreamView> only_stream,
                        const Scheduler& schedule_of, Job job) {
  Tables tables;
  RaggedBatch<Item> batch{.device = device};
  share_out(std::move(items), batch, tables, schedule_of, job);
  batch.memory = tables.upload(device, only_stream);
  return batch;
}

/// Takes the small products out of all rounds, and gives them to one launch.
void gather_sums(std::vector<std::vector<Product>>& rounds, RaggedBatch<Product>& batch, Tables& tables) {
  std::map<std::int64_t, std::vector<Product>> by_result;
  for (const std::vector<Product>& round : rounds) {
    for (const Product& product : round) {
      if (!is_small(product)) continue;
      std::vector<Product>& own = by_result[product.c.offset];
      // A vector may be one term's row and another's column, which share no tiles.
      if (!own.empty() && own.front().rows != product.rows) return;
      own.push_back(product);
    }
  }
  if (by_result.empty()) return;
  for (std::vector<Product>& round : rounds) std::erase_if(round, is_small<Product>);
  small::Group sums{.count = std::ssize(by_result)};
  std::vector<Product> terms;
  std::vector<std::int64_t> first_terms{0};
  for (const auto& [offset, own] : by_result) {
    terms.insert(terms.end(), own.begin(), own.end());
    first_terms.push_back(std::ssize(terms));
    sums.rows = std::max(sums.rows, own.front().rows);
    sums.columns = std::max(sums.columns, own.front().columns);
  }
  batch.groups = {sums};
  tables.add(terms, batch.table);
  tables.add(first_terms, batch.first_terms);
}

}  // namespace

void multiply(const EqualProducts& batch, const ProductOperands& operands, Device device, StreamView stream) {
  if (!device.is_cuda()) return cpu::multiply(batch, operands);
  if constexpr (kHasCuda) {
    if (is_small(batch.first)) return small::multiply(batch, operands, stream);
    vendor::multiply(batch, operands, device, stream);
  }
}

std::size_t workspace_bytes(Job job, const EqualFactorizations& batch, Device device) {
  if (!device.is_cuda()) return 0;
  if (medium::takes(job, batch.first))
    return medium::workspace_bytes(medium::schedule(job, batch, properties_of(device)));
  if (!goes_to_small(job, batch.first)) return 0;
  return small::workspace_bytes(job, batch, properties_of(device));
}

void factorize(const ArgumentChecker& check, Job job, const EqualFactorizations& batch,
               const FactorizationOperands& operands, [[maybe_unused]] const Context& context) {
  const Device device = check.device();
  if (!device.is_cuda()) return cpu::factorize(job, batch, operands);
  if constexpr (kHasCuda) {
    // Only Nearlight's kernels go into a graph.
    if (medium::takes(job, batch.first) &&
        (!medium::is_outrun(job, batch.first) || vendor::is_capturing(context.stream))) {
      const medium::Waves waves = medium::schedule(job, batch, properties_of(device));
      const Workspace workspace(check, context, medium::workspace_bytes(waves));
      return medium::factorize(job, waves, operands, properties_of(device), workspace.context());
    }
    if (!goes_to_small(job, batch.first))
      return vendor::factorize(job, batch, operands, device, context.stream, [] {});
    const Workspace workspace(check, context, workspace_bytes(job, batch, device));
    small::factorize(job, batch, operands, properties_of(device), workspace.context());
  }
}

bool is_capturing(Device device, StreamView stream) {
  if constexpr (kHasCuda) return device.is_cuda() && vendor::is_capturing(stream);
  return false;
}

void keep_for_graph(Device device, StreamView stream, const std::shared_ptr<const void>& plan) {
  if (device.is_cuda()) gpu::keep_for_graph(stream, plan);
}

std::vector<RaggedBatch<Product>> prepare(std::vector<std::vector<Product>> rounds, Device device,
                                          std::optional<StreamView> only_stream) {
  std::vector<RaggedBatch<Product>> batches(rounds.size());
  Tables tables;
  for (std::vector<Product>& round : rounds)
    std::erase_if(round, [](const Product& each) { return each.rows == 0 || each.columns == 0; });
  if (device.is_cuda() && rounds.size() > 1) gather_sums(rounds, batches.front(), tables);
  for (std::size_t round = 0; round < rounds.size(); ++round) {
    batches[round].device = device;
    share_out(std::move(rounds[round]), batches[round], tables,
              [&](std::span<const Product> part) { return small::schedule(part, properties_of(device)); });
  }
  if (!batches.empty()) batches.front().memory = tables.upload(device, only_stream);
  return batches;
}

RaggedBatch<Product> prepare(std::vector<Product> products, Device device,
                             std::optional<StreamView> only_stream) {
  std::vector<std::vector<Product>> rounds;
  rounds.push_back(std::move(products));
  return std::move(prepare(std::move(rounds), device, only_stream).front());
}

RaggedFactorizations prepare(Job job, std::vector<Factorization> matrices, Device device,
                             std::optional<StreamView> only_stream) {
  RaggedFactorizations batch{{.device = device}};
  Tables tables;
  if (device.is_cuda()) {
    const auto taken = std::ranges::partition(matrices, [&](const Factorization& each) {
      return !medium::takes(job, each) || (only_stream && medium::is_outrun(job, each));
    });
    medium::schedule(job, {taken.begin(), taken.end()}, properties_of(device), batch.medium, tables);
    matrices.erase(taken.begin(), taken.end());
  }
  share_out(
      std::move(matrices), batch, tables,
      [&](std::span<const Factorization> part) { return small::schedule(job, part, properties_of(device)); },
      job);
  batch.memory = tables.upload(device, only_stream);
  if (const std::size_t bytes = medium::workspace_bytes(batch.medium); bytes > 0) {
    batch.small_workspace_bytes = round_up(batch.workspace_bytes, kWorkspaceAlignment);
    batch.workspace_bytes = batch.small_workspace_bytes + bytes;
  }
  return batch;
}

void multiply(const RaggedBatch<Product>& batch, const ProductOperands& operands, StreamView stream) {
  if (!batch.device.is_cuda()) return cpu::multiply(std::span(batch.one_by_one), operands);
  if constexpr (kHasCuda) {
    const auto run_small = [&] {
      if (batch.groups.empty()) return;
      if (batch.first_terms != nullptr)
        return small::multiply_and_sum(batch.groups.front(), batch.table, batch.first_terms, operands,
                                       stream);
      small::multiply(batch.groups, batch.table, operands, stream);
    };
    if (batch.one_by_one.empty()) return run_small();
    vendor::multiply(batch.one_by_one, operands, batch.device, stream, run_small);
  }
}

void factorize(const ArgumentChecker& check, Job job, const RaggedFactorizations& batch,
               const FactorizationOperands& operands, const Context& context) {
  if (!batch.device.is_cuda()) return cpu::factorize(job, std::span(batch.one_by_one), operands);
  if constexpr (kHasCuda) {
    const Workspace workspace(check, context, batch.workspace_bytes);
    const auto run_small = [&] {
      if (batch.groups.empty()) return;
      small::factorize(job, batch.groups, batch.table, operands, properties_of(batch.device),
                       workspace.context());
    };
    const auto run_medium = [&](StreamView stream) {
      void* const memory =
          static_cast<std::byte*>(workspace.context().workspace) + batch.small_workspace_bytes;
      medium::factorize(job, batch.medium, operands, properties_of(batch.device),
                        {stream, memory, batch.workspace_bytes - batch.small_workspace_bytes});
    };
    const auto run_own = [&] {
      if (batch.medium.empty()) return run_small();
      if (batch.groups.empty()) return run_medium(context.stream);
      vendor::run_side_by_side(batch.device, context.stream, run_small, run_medium);
    };
    if (batch.one_by_one.empty()) return run_own();
    vendor::factorize(job, std::span(batch.one_by_one), operands, batch.device, context.stream, run_own);
  }
}

RaggedBatch<System> prepare(Job job, std::vector<System> systems, Device device,
                            std::optional<StreamView> only_stream) {
  const auto schedule_of = [&](std::span<const System> part) {
    return small::schedule(job, part, properties_of(device));
  };
  return split(std::move(systems), device, only_stream, schedule_of, job);
}

void solve(Job job, const EqualSystems& batch, const SystemOperands& operands, Device device,
           [[maybe_unused]] StreamView stream) {
  if (!device.is_cuda()) return cpu::solve(job, batch, operands);
  if constexpr (kHasCuda) {
    const Scratch workspace(device, small::workspace_bytes(job, batch, properties_of(device)), stream);
    small::solve(job, batch, operands, properties_of(device),
                 {.stream = stream, .workspace = workspace.data()});
  }
}

void solve(Job job, const RaggedBatch<System>& batch, const SystemOperands& operands,
           [[maybe_unused]] StreamView stream) {
  if (!batch.device.is_cuda()) return cpu::solve(job, std::span(batch.one_by_one), operands);
  if constexpr (kHasCuda) {
    const Scratch workspace(batch.device, batch.workspace_bytes, stream);
    small::solve(job, batch.groups, batch.table, operands, properties_of(batch.device),
                 {.stream = stream, .workspace = workspace.data()});
  }
}

void truncate(const TruncationTable& table, [[maybe_unused]] const steps::TruncationOnDevice& on_device,
              const TruncationOperands& operands, Device device, [[maybe_unused]] const Context& context) {
  if (!device.is_cuda()) return cpu::truncate(table, operands);
  if constexpr (kHasCuda) steps::truncate(table, on_device, operands, context);
}

void add_up(const SumTable& table, [[maybe_unused]] const steps::SumsOnDevice& on_device,
            const SumOperands& operands, Device device, [[maybe_unused]] StreamView stream) {
  if (!device.is_cuda()) return cpu::add_up(table, operands);
  if constexpr (kHasCuda) steps::add_up(table.dtype, on_device, operands, stream);
}

}  // namespace nearlight::linalg
